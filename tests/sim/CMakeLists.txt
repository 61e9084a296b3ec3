# The simulated driver. Nothing finds it unless LD_LIBRARY_PATH names this directory.
set(sim_dir ${PROJECT_BINARY_DIR}/sim)
set(COMMPOOL_SIM_DIR ${sim_dir} PARENT_SCOPE)

# Each library's file is named by its SONAME alone, as the loader looks for it.
function(commpool_sim_library target name version)
  add_library(${target} SHARED ${ARGN})
  target_link_libraries(${target} PRIVATE commpool_common)
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,nodelete)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} SUFFIX .so.${version} LIBRARY_OUTPUT_DIRECTORY ${sim_dir})
endfunction()

commpool_sim_library(commpool_sim_cuda cuda 1
  driver/allocation.cc
  driver/capture.cc
  driver/copies.cc
  driver/core.cc
  driver/costs.cc
  driver/devices.cc
  driver/gpus.cc
  driver/graphs.cc
  driver/ipc.cc
  driver/ipc_event.cc
  driver/ipc_memory.cc
  driver/links.cc
  driver/machine_file.cc
  driver/memory.cc
  driver/pinning.cc
  driver/poison.cc
  driver/runtime_entry.cc
  driver/scheduler.cc
  driver/settings.cc
  driver/streams.cc
  driver/traffic.cc)
commpool_sim_library(commpool_sim_nccl nccl 2
  nccl/allocator.cc
  nccl/collectives.cc
  nccl/communicator.cc
  nccl/mesh.cc
  nccl/numbers.cc
  nccl/registration.cc
  nccl/transfers.cc)
commpool_sim_library(commpool_sim_nvml nvidia-ml 1 nvml.cc)
target_link_libraries(commpool_sim_nccl PRIVATE commpool_sim_cuda)
target_link_libraries(commpool_sim_nvml PRIVATE commpool_sim_cuda)

add_custom_target(commpool_sim)
add_dependencies(commpool_sim commpool_sim_cuda commpool_sim_nccl commpool_sim_nvml)

# Two different character devices that anyone may open, for commpoold's --device-nodes.
file(MAKE_DIRECTORY ${sim_dir}/dev)
file(CREATE_LINK /dev/null ${sim_dir}/dev/nvidia0 SYMBOLIC)
file(CREATE_LINK /dev/zero ${sim_dir}/dev/nvidia1 SYMBOLIC)

if(COMMPOOL_PYTHON)
  include(Torch.cmake)
endif()

commpool_test(sim_test
  SOURCES costs_test.cc driver_test.cc ipc_test.cc nccl_test.cc traffic_test.cc used_memory_test.cc
  LIBRARIES commpool_test_support commpool_sim_cuda commpool_sim_nccl commpool_sim_nvml)
