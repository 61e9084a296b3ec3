if(NOT COMMPOOL_DAEMON)
  return()
endif()

add_library(commpool_ledger_invariants STATIC ledger/ledger_invariants.cc)
target_link_libraries(commpool_ledger_invariants PUBLIC commpool_ledger)

commpool_test(ledger_test UNIT
  SOURCES ledger/card_test.cc ledger/claims_test.cc ledger/lease_table_test.cc ledger/names_test.cc
    ledger/lazy_turns_test.cc ledger/lending_test.cc ledger/promises_test.cc ledger/swaps_test.cc
    ledger/queue_test.cc ledger/room_test.cc ledger/rules_test.cc
    ledger/tables_test.cc ledger/versions_test.cc
  LIBRARIES commpool_ledger commpool_ledger_invariants)

commpool_test(restart_test UNIT
  SOURCES record/record_test.cc record/restore_test.cc
  LIBRARIES commpool_engine commpool_ledger_invariants)
target_compile_definitions(restart_test PRIVATE
  COMMPOOL_SAMPLE_RECORDS="${CMAKE_CURRENT_SOURCE_DIR}/record/")

# A library, so that it is optimised.
add_library(commpool_simulation STATIC
  ledger/ledger_model.cc ledger/ledger_model_checks.cc ledger/ledger_model_line.cc
    ledger/simulation.cc)
target_link_libraries(commpool_simulation
  PUBLIC commpool_common
  PRIVATE commpool_engine commpool_ledger_invariants)
commpool_optimize(2 commpool_simulation)
commpool_test(simulation_test SOURCES ledger/ledger_random_test.cc LIBRARIES commpool_simulation)

commpool_test(daemon_parsers_test UNIT
  SOURCES base/parsers_test.cc
  LIBRARIES commpool_engine)

commpool_test(history_test UNIT SOURCES engine/history_test.cc LIBRARIES commpool_engine)
