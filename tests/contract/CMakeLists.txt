# One program for every back end. The GPU bundle runs it on a real driver.
add_executable(contract_test
  advice_test.cc
  backend.cc
  buffers_test.cc
  collectives_test.cc
  fixture.cc
  graphs_test.cc
  ranks_test.cc
  regions_test.cc
  registration_test.cc
  segments_test.cc
  sharing_test.cc
  streams_test.cc
  turns_test.cc)
target_compile_options(contract_test PRIVATE -O0)
target_link_libraries(contract_test
  PRIVATE commpool commpool_test_support GTest::gmock GTest::gtest_main)

# These are the longest tests, and their COST has them start first.
add_test(NAME contract.host COMMAND contract_test --gtest_brief=1)
set_tests_properties(contract.host PROPERTIES COST 10 ENVIRONMENT COMMPOOL_TEST_DEVICE=cpu)

foreach(reexport allow refuse)
  add_test(NAME contract.sim.reexport_${reexport} COMMAND contract_test --gtest_brief=1)
  set_tests_properties(contract.sim.reexport_${reexport} PROPERTIES COST 30 ENVIRONMENT
    "COMMPOOL_TEST_DEVICE=cuda;LD_LIBRARY_PATH=${COMMPOOL_SIM_DIR};COMMPOOL_SIM_REEXPORT=${reexport}")
endforeach()
