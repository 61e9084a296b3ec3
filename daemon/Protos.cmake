# commpool_messages: those of the session protocol and of the record, without gRPC.
# commpool_protos: those, the gRPC service, and the descriptors that reflection serves.
set(proto_dir ${PROJECT_SOURCE_DIR}/proto)
set(out ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${out})

set(protoc protobuf::protoc -I${proto_dir} -I${GRPC_PROTO_DIR} -I${Protobuf_INCLUDE_DIR})
set(own_protos ${proto_dir}/commpool/v1/allocator.proto ${proto_dir}/commpool/v1/session.proto)

set(generated "")
foreach(stem commpool/v1/allocator commpool/v1/allocator.grpc grpc/reflection/v1/reflection)
  list(APPEND generated ${out}/${stem}.pb.cc ${out}/${stem}.pb.h)
endforeach()
add_custom_command(
  OUTPUT ${out}/commpool/v1/session.pb.cc ${out}/commpool/v1/session.pb.h
    ${out}/record.pb.cc ${out}/record.pb.h
  COMMAND ${protoc} --cpp_out=${out} commpool/v1/session.proto
  COMMAND protobuf::protoc -I${CMAKE_CURRENT_SOURCE_DIR}/record --cpp_out=${out} record.proto
  DEPENDS ${proto_dir}/commpool/v1/session.proto record/record.proto
  VERBATIM)
add_library(commpool_messages STATIC ${out}/commpool/v1/session.pb.cc ${out}/record.pb.cc)
target_include_directories(commpool_messages SYSTEM PUBLIC ${out})
target_link_libraries(commpool_messages PUBLIC protobuf::libprotobuf)

add_custom_command(
  OUTPUT ${generated}
  COMMAND ${protoc} --cpp_out=${out} commpool/v1/allocator.proto grpc/reflection/v1/reflection.proto
  COMMAND ${protoc} --grpc_out=${out} --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN}
    commpool/v1/allocator.proto
  DEPENDS ${own_protos}
  VERBATIM)

# Generated C++ drops the comments, and they are the manual that `grpcurl describe` prints.
add_custom_command(
  OUTPUT ${out}/descriptors.cc
  COMMAND ${protoc} --include_source_info --include_imports
    --descriptor_set_out=${out}/descriptors.bin ${own_protos} grpc/health/v1/health.proto
    grpc/reflection/v1/reflection.proto grpc/reflection/v1alpha/reflection.proto
  COMMAND ${CMAKE_COMMAND} -DINPUT=${out}/descriptors.bin -DOUTPUT=${out}/descriptors.cc
    -P ${CMAKE_CURRENT_SOURCE_DIR}/control/EmbedDescriptors.cmake
  DEPENDS ${own_protos} control/EmbedDescriptors.cmake
  VERBATIM)

add_library(commpool_protos STATIC ${generated} ${out}/descriptors.cc)
target_link_libraries(commpool_protos PUBLIC commpool_messages PkgConfig::GRPC)

# protoc gives the tables in every file the same names.
set_target_properties(commpool_messages commpool_protos PROPERTIES UNITY_BUILD OFF)

add_custom_target(commpool_daemon_protos DEPENDS ${generated} ${out}/record.pb.h)
add_dependencies(commpool_generated commpool_daemon_protos)
