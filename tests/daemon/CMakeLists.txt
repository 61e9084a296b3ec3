if(NOT COMMPOOL_DAEMON)
  return()
endif()

add_library(commpool_ledger_invariants STATIC ledger_invariants.cc)
target_link_libraries(commpool_ledger_invariants PUBLIC commpool_ledger)

commpool_test(ledger_test UNIT
  SOURCES claims_test.cc lease_table_test.cc names_test.cc queue_test.cc room_test.cc rules_test.cc
  LIBRARIES commpool_ledger commpool_ledger_invariants)

commpool_test(restart_test UNIT
  SOURCES record_test.cc restore_test.cc
  LIBRARIES commpool_engine commpool_ledger_invariants)
target_compile_definitions(restart_test PRIVATE
  COMMPOOL_SAMPLE_RECORD="${CMAKE_CURRENT_SOURCE_DIR}/record_v1.bin")

# A library, so that it is optimised.
add_library(commpool_simulation STATIC
  ledger_model.cc ledger_model_checks.cc ledger_model_line.cc simulation.cc)
target_link_libraries(commpool_simulation
  PUBLIC commpool_common
  PRIVATE commpool_engine commpool_ledger_invariants)
commpool_optimize(2 commpool_simulation)
commpool_test(simulation_test SOURCES ledger_random_test.cc LIBRARIES commpool_simulation)

commpool_test(daemon_parsers_test UNIT
  SOURCES parsers_test.cc
  LIBRARIES commpool_engine)

# Preloaded into the daemon by the end-to-end tests.
add_library(commpool_limited_kernel MODULE limited_kernel.cc)
target_link_libraries(commpool_limited_kernel PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(commpool_limited_kernel PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/lib)

add_library(commpool_gates MODULE gates.cc)
target_link_libraries(commpool_gates PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(commpool_gates PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/lib)
