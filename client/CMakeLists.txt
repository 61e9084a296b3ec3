find_program(PROTOC_C protoc-c)
# Static, because the library may depend on nothing but the C and C++ runtimes.
find_library(PROTOBUF_C_ARCHIVE libprotobuf-c.a)
if(NOT PROTOC_C OR NOT PROTOBUF_C_ARCHIVE)
  message(FATAL_ERROR "commpool needs protobuf-c's compiler, protoc-c, and its static library, "
    "libprotobuf-c.a. On Debian or Ubuntu:\n  apt-get install protobuf-c-compiler libprotobuf-c-dev")
endif()

set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
set(session_proto ${PROJECT_SOURCE_DIR}/proto/commpool/v1/session.proto)
file(MAKE_DIRECTORY ${generated})
add_custom_command(
  OUTPUT ${generated}/commpool/v1/session.pb-c.c ${generated}/commpool/v1/session.pb-c.h
  COMMAND ${PROTOC_C} -I ${PROJECT_SOURCE_DIR}/proto --c_out=${generated} ${session_proto}
  DEPENDS ${session_proto})
add_custom_target(commpool_client_protos DEPENDS ${generated}/commpool/v1/session.pb-c.h)
add_dependencies(commpool_generated commpool_client_protos)

# The pure part: offsets only, no I/O.
file(GLOB packer_sources CONFIGURE_DEPENDS src/packer*.cc)
add_library(commpool_placement STATIC
  src/arena.cc
  src/learner.cc
  src/loose_arena.cc
  src/plan.cc
  ${packer_sources})
target_include_directories(commpool_placement PUBLIC ${PROJECT_SOURCE_DIR})
# The packer's budget is a count of work, and unoptimised under the sanitizers it takes minutes.
target_compile_options(commpool_placement PRIVATE $<$<NOT:$<CONFIG:Release>>:-O1>)

# The calls to the daemon, apart so that they can be measured without mapping a slab.
add_library(commpool_session OBJECT
  src/calls.cc
  src/channel.cc
  src/exec_lock.cc
  src/holds.cc
  src/link.cc
  src/process.cc
  src/session.cc
  ${generated}/commpool/v1/session.pb-c.c)
target_include_directories(commpool_session SYSTEM PUBLIC ${generated})
target_link_libraries(commpool_session PUBLIC commpool_common ${PROTOBUF_C_ARCHIVE})

add_library(commpool SHARED
  src/admission.cc
  src/advice.cc
  src/agreement.cc
  src/c_api.cc
  src/c_api_groups.cc
  src/c_api_sharing.cc
  src/cuda_device.cc
  src/group.cc
  src/host_mapping.cc
  src/named.cc
  src/nccl.cc
  src/nccl_exchange.cc
  src/pipe.cc
  src/placement.cc
  src/placement_graphs.cc
  src/placement_steps.cc
  src/placement_turns.cc
  src/receiver.cc
  src/registrar.cc
  src/registrations.cc
  src/segments.cc
  src/sender.cc
  src/slabs.cc
  src/stream_order.cc)
add_library(commpool::commpool ALIAS commpool)
target_include_directories(commpool PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_features(commpool INTERFACE cxx_std_20)  # For commpool.hpp.
target_link_libraries(commpool PRIVATE commpool_placement commpool_session)
# nodelete: the fork and exit handlers must outlive a dlclose.
target_link_options(commpool PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/src/exports.map LINKER:-z,nodelete)
set_target_properties(commpool PROPERTIES
  SOVERSION 0  # Goes up only when the C ABI breaks.
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/src/exports.map)
# So that a planned acquire is one function, not a call into each of four files.
foreach(part commpool commpool_session)
  target_compile_options(${part} PRIVATE -fno-semantic-interposition)
  set_target_properties(${part} PROPERTIES INTERPROCEDURAL_OPTIMIZATION_RELEASE ON)
endforeach()

if(COMMPOOL_PYTHON)
  add_subdirectory(python)
endif()
