add_library(commpool_packing_problems STATIC plan/problems.cc)
target_link_libraries(commpool_packing_problems PUBLIC commpool_common)

commpool_test(packer_test UNIT
  SOURCES plan/packer_test.cc
  LIBRARIES commpool_plan commpool_packing_problems)

commpool_test(placement_test UNIT
  SOURCES plan/arena_test.cc plan/buffer_allocator_test.cc plan/plan_test.cc group/placement_test.cc
  LIBRARIES commpool_plan commpool)
commpool_test(client_test
  SOURCES collective/agreement_test.cc group/group_test.cc session/handles_test.cc
    session/session_test.cc session/c_header.c
  LIBRARIES commpool commpool_common commpool_test_support)
add_dependencies(client_test commpoold commpoolctl)
# A program of its own, because it replaces operator new.
commpool_test(fast_path_test UNIT SOURCES group/fast_path_test.cc LIBRARIES commpool)

# The library exports only its C interface, so these compile the parts that they test.
set(src ${PROJECT_SOURCE_DIR}/client/src)
commpool_test(gate_test UNIT SOURCES base/gate_test.cc ${src}/base/gate.cc LIBRARIES commpool_common)
commpool_test(memory_test UNIT
  SOURCES memory/backing_test.cc
    ${src}/base/process.cc ${src}/memory/address_range.cc ${src}/memory/backing.cc
    ${src}/memory/cuda_device.cc
  LIBRARIES commpool_common)
add_test(NAME memory.sim COMMAND memory_test)
set_tests_properties(memory.sim PROPERTIES ENVIRONMENT
  "COMMPOOL_TEST_DEVICE=cuda;LD_LIBRARY_PATH=${COMMPOOL_SIM_DIR}")
