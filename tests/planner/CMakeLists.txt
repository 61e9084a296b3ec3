add_library(commpool_packing_problems STATIC problems.cc)
target_link_libraries(commpool_packing_problems PUBLIC commpool_common)

commpool_test(packer_test UNIT
  SOURCES packer_test.cc
  LIBRARIES commpool_plan commpool_packing_problems)
