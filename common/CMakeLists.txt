add_library(commpool_common STATIC
  bytes.cc
  cuda_driver.cc
  cuda_memory.cc
  failure.cc
  nccl_settings.cc
  packet_socket.cc
  paths.cc)
target_include_directories(commpool_common PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_definitions(commpool_common PUBLIC COMMPOOL_VERSION="${PROJECT_VERSION}")
target_link_libraries(commpool_common PUBLIC commpool_cuda_headers Threads::Threads ${CMAKE_DL_LIBS})
