cmake_minimum_required(VERSION 3.25)
project(commpool VERSION 0.1.0 LANGUAGES C CXX)

set(COMMPOOL_DAEMON ON CACHE STRING
  "Build commpoold and commpoolctl: ON, OFF, or AUTO for only if gRPC and the rest are there")
option(COMMPOOL_PYTHON "Build the Python package" ON)
option(COMMPOOL_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

# Most of a small file's compile time goes to the standard headers, so files are compiled in batches.
option(CMAKE_UNITY_BUILD "Compile each target's files in batches" ON)

# commpool_optimize(LEVEL TARGET...): in a Release build, -O<LEVEL> in place of -O3.
function(commpool_optimize level)
  foreach(target IN LISTS ARGN)
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O${level}>)
  endforeach()
endfunction()

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

find_package(Threads REQUIRED)
include(GNUInstallDirs)
include(cmake/CudaHeaders.cmake)
set(no_daemon_because "It was built with COMMPOOL_DAEMON=OFF.")
if(COMMPOOL_DAEMON)
  include(cmake/DaemonDependencies.cmake)
endif()

# The headers that protoc writes, which is all that clang-tidy needs built.
add_custom_target(commpool_generated)

block()
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)  # One for each target. The tests keep CMake's batches of 8.
  add_subdirectory(common)
  add_subdirectory(client)
  if(COMMPOOL_DAEMON)
    add_subdirectory(daemon)
  endif()
endblock()
include(cmake/Install.cmake)
if(COMMPOOL_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
