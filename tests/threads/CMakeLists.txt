if(NOT COMMPOOL_DAEMON)
  return()
endif()

# It has no gRPC, across which ThreadSanitizer reports races that are none.
add_executable(threads_test
  daemon_thread.cc threads_test.cc ../contract/backend.cc ../support/gpu.cc)
target_compile_options(threads_test PRIVATE -O0)
target_link_libraries(threads_test PRIVATE commpool commpool_engine GTest::gtest_main)
add_dependencies(threads_test commpool_sim_cuda commpool_sim_nvml)

add_test(NAME threads.host COMMAND threads_test)
set_tests_properties(threads.host PROPERTIES ENVIRONMENT COMMPOOL_TEST_DEVICE=cpu)
add_test(NAME threads.sim COMMAND threads_test)
set_tests_properties(threads.sim PROPERTIES ENVIRONMENT
  "COMMPOOL_TEST_DEVICE=cuda;LD_LIBRARY_PATH=${COMMPOOL_SIM_DIR}")
