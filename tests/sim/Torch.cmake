# What torch needs on top of the simulated driver: a CUDA runtime, and kernels for its operators.
# The target commpool_sim_torch builds them for the torch in .venv, and commpool_sim_oldest_torch for
# the one in build/oldest. Each exists only once that torch is installed.
set(torch_dir ${sim_dir}/torch)

commpool_sim_library(commpool_sim_runtime cudart 13
  runtime/devices.cc runtime/graphs.cc runtime/ipc.cc runtime/kernels.cc runtime/memory.cc
  runtime/streams.cc)
target_link_libraries(commpool_sim_runtime PRIVATE commpool_sim_cuda)
target_link_options(commpool_sim_runtime PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/runtime/exports.map)
set_target_properties(commpool_sim_runtime PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${torch_dir})

# torch links against far more than it calls. So `target` gets a weak stub, which fails with
# `result`, for each function of the wheel's library that matches `pattern`.
function(commpool_sim_stubs target pattern result)
  file(GLOB real CONFIGURE_DEPENDS
    ${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages/nvidia/*/lib/${pattern})
  if(NOT real)
    return()
  endif()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${real})
  execute_process(COMMAND ${CMAKE_NM} --dynamic --defined-only ${real} OUTPUT_VARIABLE symbols)
  string(REGEX MATCHALL " [TW] (__)?(cuda|nccl)[A-Za-z0-9_]+" names "${symbols}")
  list(TRANSFORM names REPLACE " . (.*)"
    "extern \"C\" [[gnu::weak]] int \\1() { return NotSimulated(__func__, ${result})@end@ }")
  list(JOIN names "\n" stubs)
  string(REPLACE "@end@" ";" stubs "${stubs}")
  set(file ${CMAKE_CURRENT_BINARY_DIR}/${target}_stubs.cc)
  file(CONFIGURE OUTPUT ${file} @ONLY CONTENT
    "#include \"tests/sim/driver/core.h\"\nusing commpool::sim::NotSimulated;\n@stubs@\n")
  set_source_files_properties(${file} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -O0)
  target_sources(${target} PRIVATE ${file})
endfunction()

commpool_sim_stubs(commpool_sim_runtime libcudart.so.13 801)  # cudaErrorNotSupported
commpool_sim_stubs(commpool_sim_nccl libnccl.so.2 5)  # ncclInvalidUsage

configure_file(torch/simulated_gpu.py ${torch_dir}/simulated_gpu.py COPYONLY)
set(plug_in ${torch_dir}/simulated_gpu-0.dist-info)
file(WRITE ${plug_in}/METADATA "Metadata-Version: 2.1\nName: simulated-gpu\nVersion: 0\n")
file(WRITE ${plug_in}/entry_points.txt "[torch.backends]\nsimulated_gpu = simulated_gpu:load\n")

# torch's C++ interface changes with each release, so each has a library of its own.
function(commpool_sim_operators target venv)
  file(GLOB info CONFIGURE_DEPENDS ${venv}/lib/python3*/site-packages/torch-*.dist-info)
  if(NOT info MATCHES "^(.*)/torch-(.*)\\.dist-info$")
    return()
  endif()
  set(torch ${CMAKE_MATCH_1}/torch)
  add_library(${target} MODULE ${ARGN} torch/call.cc torch/operators.cc)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME operators-${CMAKE_MATCH_2} PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${torch_dir})
  target_include_directories(${target} SYSTEM PRIVATE ${torch}/include)
  target_link_libraries(${target} PRIVATE commpool_common commpool_sim_cuda)
  foreach(library c10 c10_cuda torch_cpu torch_cuda)
    target_link_libraries(${target} PRIVATE ${torch}/lib/lib${library}.so)
  endforeach()
  add_dependencies(${target} commpool_sim commpool_sim_runtime)
endfunction()

commpool_sim_operators(commpool_sim_torch ${PROJECT_SOURCE_DIR}/.venv)
commpool_sim_operators(commpool_sim_oldest_torch ${PROJECT_SOURCE_DIR}/build/oldest EXCLUDE_FROM_ALL)
