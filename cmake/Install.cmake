# What `cmake --install` installs: the components `library`, `development` and `daemon`.
# The wheel's component, `python`, is installed only when it is asked for.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/commpool)
set(staging ${PROJECT_BINARY_DIR}/install)

install(TARGETS commpool EXPORT commpool
  LIBRARY COMPONENT library NAMELINK_COMPONENT development
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY client/include/commpool TYPE INCLUDE COMPONENT development)

# The library has no dependencies to find, so its exported target is the whole package.
install(EXPORT commpool FILE commpool-config.cmake NAMESPACE commpool::
  DESTINATION ${package_dir} COMPONENT development)
write_basic_package_version_file(${staging}/commpool-config-version.cmake
  COMPATIBILITY SameMajorVersion)
install(FILES ${staging}/commpool-config-version.cmake
  DESTINATION ${package_dir} COMPONENT development)

# Relative, because `cmake --install --prefix` may choose another prefix after this has run.
file(RELATIVE_PATH pkgconfig_to_headers
  ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/commpool.pc.in ${staging}/commpool.pc @ONLY)
install(FILES ${staging}/commpool.pc
  DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT development)

if(COMMPOOL_DAEMON)
  install(TARGETS commpoold commpoolctl COMPONENT daemon)
endif()

# The wheel's programs. deploy/make_packages.sh has them built already, and names their folder.
set(in_wheel COMPONENT python EXCLUDE_FROM_ALL)
if(COMMPOOL_DAEMON)
  install(TARGETS commpoold commpoolctl DESTINATION commpool/bin ${in_wheel})
elseif(COMMPOOL_PROGRAMS)
  install(DIRECTORY ${COMMPOOL_PROGRAMS}/ DESTINATION commpool/bin USE_SOURCE_PERMISSIONS ${in_wheel})
else()
  file(WRITE ${staging}/missing.txt "${no_daemon_because}\n"
    "To get the daemon, build commpool again with what it lacked, or install its wheel.\n")
  install(FILES ${staging}/missing.txt DESTINATION commpool/bin ${in_wheel})
endif()

# protobuf-c is linked in, and its licence asks that its notice go with the binary.
set(notice /usr/share/doc/libprotobuf-c-dev/copyright)
install(FILES ${notice} TYPE DOC RENAME copyright.protobuf-c COMPONENT library OPTIONAL)
install(FILES ${notice} DESTINATION commpool RENAME copyright.protobuf-c
  COMPONENT python EXCLUDE_FROM_ALL OPTIONAL)
