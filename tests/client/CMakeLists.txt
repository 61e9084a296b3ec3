add_library(commpool_packing_problems STATIC plan/problems.cc)
target_link_libraries(commpool_packing_problems PUBLIC commpool_common)

commpool_test(packer_test UNIT
  SOURCES plan/packer_test.cc
  LIBRARIES commpool_plan commpool_packing_problems)

commpool_test(placement_test UNIT
  SOURCES plan/arena_test.cc plan/plan_test.cc group/placement_test.cc
  LIBRARIES commpool_plan commpool)
commpool_test(client_test
  SOURCES collective/agreement_test.cc group/group_test.cc session/handles_test.cc
    session/session_test.cc session/c_header.c
  LIBRARIES commpool commpool_common commpool_test_support)
add_dependencies(client_test commpoold commpoolctl)
# A program of its own, because it replaces operator new.
commpool_test(fast_path_test UNIT SOURCES group/fast_path_test.cc LIBRARIES commpool)
