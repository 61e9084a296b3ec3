find_package(nlohmann_json REQUIRED)

add_library(commpool_test_support STATIC
  daemon_process.cc gpu.cc nccl_communicator.cc ranks.cc subprocess.cc)
target_link_libraries(commpool_test_support
  PUBLIC commpool_common commpool_headers
  PRIVATE GTest::gtest nlohmann_json::nlohmann_json)
