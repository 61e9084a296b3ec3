commpool_test(placement_test UNIT
  SOURCES arena_test.cc plan_test.cc placement_test.cc
  LIBRARIES commpool_plan commpool)
commpool_test(client_test
  SOURCES agreement_test.cc group_test.cc handles_test.cc session_test.cc c_header.c
  LIBRARIES commpool commpool_common commpool_test_support)
add_dependencies(client_test commpoold commpoolctl)
# A program of its own, because it replaces operator new.
commpool_test(fast_path_test UNIT SOURCES fast_path_test.cc LIBRARIES commpool)
