# Finds the CUDA and NCCL headers. Nothing links against either library: both are loaded at run
# time. A toolkit is used if there is one, otherwise NVIDIA's wheels in .venv. pip's build prefers
# the wheels that pyproject.toml asks for, so that it does not depend on the machine's toolkit.
if(SKBUILD)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import nvidia; print(*(p + '/*' for p in nvidia.__path__), sep=';')"
    OUTPUT_VARIABLE patterns OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  file(GLOB roots ${patterns} "")
endif()
file(GLOB wheel_roots ${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages/nvidia/*)
list(APPEND roots ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{NCCL_HOME} /usr/local/cuda ${wheel_roots})
find_path(COMMPOOL_CUDA_INCLUDE_DIR cuda.h HINTS ${roots} PATH_SUFFIXES include)
find_path(COMMPOOL_NCCL_INCLUDE_DIR nccl.h HINTS ${roots} PATH_SUFFIXES include)
if(NOT COMMPOOL_CUDA_INCLUDE_DIR OR NOT COMMPOOL_NCCL_INCLUDE_DIR)
  message(FATAL_ERROR "commpool needs the headers cuda.h and nccl.h, though not a GPU. Set "
    "CUDA_HOME and NCCL_HOME to where they are installed, or run ./dev build, which fetches them.")
endif()

add_library(commpool_cuda_headers INTERFACE)
target_include_directories(commpool_cuda_headers SYSTEM INTERFACE
  ${COMMPOOL_CUDA_INCLUDE_DIR} ${COMMPOOL_NCCL_INCLUDE_DIR})
