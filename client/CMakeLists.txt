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

# Each folder of src/ is a layer, and includes only those before it: see docs/architecture.md.
function(sources_of variable)
  list(TRANSFORM ARGN REPLACE ".+" "src/\\0/*.cc")
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()

sources_of(sources plan/packer)
add_library(commpool_packer STATIC ${sources})
target_link_libraries(commpool_packer PUBLIC commpool_common)
# Its budget is a count of work, and unoptimised under the sanitizers it takes minutes.
target_compile_options(commpool_packer PRIVATE $<$<NOT:$<CONFIG:Release>>:-O1>)

# The pure part: offsets only, no I/O.
sources_of(sources plan)
add_library(commpool_plan STATIC ${sources})
target_link_libraries(commpool_plan PUBLIC commpool_packer)

# The calls to the daemon, apart so that they can be measured without mapping a slab.
sources_of(sources base session)
add_library(commpool_session OBJECT ${sources} ${generated}/commpool/v1/session.pb-c.c)
target_include_directories(commpool_session SYSTEM PUBLIC ${generated})
target_link_libraries(commpool_session PUBLIC commpool_common ${PROTOBUF_C_ARCHIVE})

sources_of(sources memory collective region group share turn capi)
add_library(commpool SHARED ${sources})
add_library(commpool::commpool ALIAS commpool)
target_include_directories(commpool PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_features(commpool INTERFACE cxx_std_20)  # For commpool.hpp.
target_link_libraries(commpool PRIVATE commpool_plan commpool_session)
# nodelete: the fork and exit handlers must outlive a dlclose.
target_link_options(commpool PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/src/capi/exports.map LINKER:-z,nodelete)
set_target_properties(commpool PROPERTIES
  SOVERSION 0  # Goes up only when the C ABI breaks.
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/src/capi/exports.map)
# So that a planned acquire is one function, not a call into each of four files.
foreach(part commpool commpool_plan commpool_session)
  target_compile_options(${part} PRIVATE -fno-semantic-interposition)
  set_target_properties(${part} PROPERTIES INTERPROCEDURAL_OPTIMIZATION_RELEASE ON)
endforeach()

add_subdirectory(turns)
if(COMMPOOL_PYTHON)
  add_subdirectory(python)
endif()
