find_package(nlohmann_json REQUIRED)

add_library(commpool_test_support STATIC
  daemon_process.cc gpu.cc nccl_communicator.cc ranks.cc subprocess.cc)
target_link_libraries(commpool_test_support
  PUBLIC commpool commpool_common
  PRIVATE GTest::gtest nlohmann_json::nlohmann_json)
if(COMMPOOL_DAEMON)
  add_dependencies(commpool_test_support commpoold commpoolctl)
endif()

commpool_test(support_test SOURCES ranks_test.cc LIBRARIES commpool_test_support)

# Preloaded by the end-to-end tests.
foreach(name fault_injector gates limited_kernel)
  add_library(commpool_${name} MODULE preload/${name}.cc)
  target_link_libraries(commpool_${name} PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(commpool_${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/lib)
endforeach()
