if(NOT COMMPOOL_DAEMON)
  return()
endif()

commpool_test(ledger_test
  SOURCES lease_table_test.cc ledger_model.cc ledger_random_test.cc room_test.cc
  LIBRARIES commpool_ledger)

commpool_test(daemon_parsers_test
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
