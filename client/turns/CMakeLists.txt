# The library that `commpoolctl run --turns` preloads. It goes into every process of a command, so
# it brings no other library with it, and is never built with a sanitizer.
add_library(commpool_turns MODULE
  driver_hooks.cc gate.cc job.cc library.cc memory.cc ranks.cc steward.cc torch_hooks.cc
  ${PROJECT_SOURCE_DIR}/common/bytes.cc ${PROJECT_SOURCE_DIR}/common/failure.cc)
target_include_directories(commpool_turns PRIVATE ${PROJECT_SOURCE_DIR} ../include)
target_link_libraries(commpool_turns PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# Its dlsym must end in a jump, since the real one goes by its return address.
target_compile_options(commpool_turns PRIVATE -O2 -foptimize-sibling-calls -fno-sanitize=all)
target_link_options(commpool_turns PRIVATE -fno-sanitize=all -static-libstdc++ LINKER:-soname,libcommpool_turns.so
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(commpool_turns PROPERTIES LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
add_dependencies(commpool_turns commpool)

# It looks for libcommpool beside itself.
install(TARGETS commpool_turns LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT library)
install(TARGETS commpool_turns LIBRARY DESTINATION commpool COMPONENT python EXCLUDE_FROM_ALL)
