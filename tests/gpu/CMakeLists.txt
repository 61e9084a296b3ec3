# The example needs libcuda.so.1 and libnccl.so.2 like any CUDA program. It links against the
# simulated ones, so that it builds without them, and is given no path to those.
add_executable(collectives ${PROJECT_SOURCE_DIR}/client/examples/collectives.cc)
target_link_libraries(collectives
  PRIVATE commpool commpool_cuda_headers commpool_sim_cuda commpool_sim_nccl)
set_target_properties(collectives PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH $ORIGIN/../lib)

find_package(nlohmann_json REQUIRED)
add_executable(gpu_probe
  probe.cc probe_calls.cc probe_costs.cc probe_link.cc probe_memory.cc probe_nccl.cc probe_tools.cc)
target_compile_options(gpu_probe PRIVATE -O0)
target_link_libraries(gpu_probe PRIVATE commpool_test_support nlohmann_json::nlohmann_json)

foreach(reexport allow refuse)
  set(environment LD_LIBRARY_PATH=${COMMPOOL_SIM_DIR} COMMPOOL_SIM_REEXPORT=${reexport})

  # Its answer follows the driver's. test_bundle.py runs the whole probe.
  add_test(NAME probe.sim.reexport_${reexport} COMMAND gpu_probe reexport)
  string(COMPARE EQUAL ${reexport} allow allowed)
  set_tests_properties(probe.sim.reexport_${reexport} PROPERTIES
    ENVIRONMENT "${environment}"
    PASS_REGULAR_EXPRESSION "can be exported again\",$<IF:${allowed},true,false>"
    FAIL_REGULAR_EXPRESSION "cannot rely on")

  foreach(mode local symmetric)
    set(test example.sim.reexport_${reexport}.${mode})
    add_test(NAME ${test} COMMAND ${PROJECT_BINARY_DIR}/bin/commpoolctl
      run --device-nodes ${COMMPOOL_SIM_DIR}/dev -- $<TARGET_FILE:collectives> --${mode})
    set_tests_properties(${test} PROPERTIES
      ENVIRONMENT "${environment}" FAIL_REGULAR_EXPRESSION "violation;registrations: 0")
  endforeach()
endforeach()
