# Finds the CUDA and NCCL headers. Nothing links against either library: both are loaded at run
# time. A toolkit is used if there is one, otherwise NVIDIA's wheels in .venv.
file(GLOB wheel_roots ${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages/nvidia/*)
set(roots ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{NCCL_HOME} /usr/local/cuda ${wheel_roots})
find_path(COMMPOOL_CUDA_INCLUDE_DIR cuda.h HINTS ${roots} PATH_SUFFIXES include REQUIRED)
find_path(COMMPOOL_NCCL_INCLUDE_DIR nccl.h HINTS ${roots} PATH_SUFFIXES include REQUIRED)

add_library(commpool_cuda_headers INTERFACE)
target_include_directories(commpool_cuda_headers SYSTEM INTERFACE
  ${COMMPOOL_CUDA_INCLUDE_DIR} ${COMMPOOL_NCCL_INCLUDE_DIR})
