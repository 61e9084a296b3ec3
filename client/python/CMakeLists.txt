if(NOT DEFINED Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python)
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

set(package ${PROJECT_BINARY_DIR}/python/commpool)

add_library(commpool_python MODULE
  native/buffer.cc
  native/calls.cc
  native/dlpack.cc
  native/group.cc
  native/module.cc
  native/tensors.cc)
target_include_directories(commpool_python PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(commpool_python PRIVATE commpool Python::Module)
# The stable ABI, so that one build serves every Python from 3.11 on.
target_compile_definitions(commpool_python PRIVATE Py_LIMITED_API=0x030B0000)
set_target_properties(commpool_python PROPERTIES
  OUTPUT_NAME _native
  PREFIX ""
  SUFFIX .abi3.so
  LIBRARY_OUTPUT_DIRECTORY ${package}
  CXX_VISIBILITY_PRESET hidden
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH $ORIGIN)
# A wheel cannot hold a link, so the library goes in under its SONAME alone.
install(TARGETS commpool commpool_python
  LIBRARY DESTINATION commpool COMPONENT python NAMELINK_SKIP EXCLUDE_FROM_ALL)

# build/python is an importable copy of the package, made of links so that edits show at once.
set(source ${CMAKE_CURRENT_SOURCE_DIR}/commpool)
file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${source}
  ${source}/*.py ${source}/*.pyi ${source}/*.typed)
file(GLOB_RECURSE old_links ${package}/*.py)
file(REMOVE ${old_links} ${package}/libcommpool.so)
foreach(file IN LISTS files)
  cmake_path(GET file PARENT_PATH directory)
  file(MAKE_DIRECTORY ${package}/${directory})
  file(CREATE_LINK ${source}/${file} ${package}/${file} SYMBOLIC)
endforeach()
get_target_property(abi commpool SOVERSION)
file(CREATE_LINK ../../lib/libcommpool.so.${abi} ${package}/libcommpool.so.${abi} SYMBOLIC)
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/_commpool_auto ${package}/../_commpool_auto SYMBOLIC)

# With the wheel's entry points, so that torch and the engines find its plug-ins there too.
set(project_file ${PROJECT_SOURCE_DIR}/pyproject.toml)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${project_file})
file(STRINGS ${project_file} lines REGEX "^(\\[project\\.entry-points|commpool = )")
list(JOIN lines "\n" entry_points)
string(REGEX REPLACE "project\\.entry-points\\.|\"" "" entry_points "${entry_points}")
set(info ${package}-${PROJECT_VERSION}.dist-info)
file(WRITE ${info}/entry_points.txt "${entry_points}\n")
file(WRITE ${info}/METADATA "Metadata-Version: 2.1\nName: commpool\nVersion: ${PROJECT_VERSION}\n")
