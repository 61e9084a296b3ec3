find_package(GTest REQUIRED)
include(GoogleTest)

# Test programs stay out of bin/, which holds what users run.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

# Only the benchmarks need more.
add_compile_options($<$<CONFIG:Release>:-O1>)

# The test programs that start no daemon and no other process. `./dev unit` builds and runs them.
add_custom_target(unit_tests)

# commpool_test(NAME [UNIT] SOURCES ... LIBRARIES ...): one GoogleTest program.
function(commpool_test name)
  cmake_parse_arguments(ARG "UNIT" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_compile_options(${name} PRIVATE -O0)  # Optimising GoogleTest's macros triples the build.
  target_link_libraries(${name} PRIVATE ${ARG_LIBRARIES} GTest::gmock GTest::gtest_main)
  if(ARG_UNIT)
    add_dependencies(unit_tests ${name})
    set(label PROPERTIES LABELS unit)
  endif()
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST ${label})
endfunction()

add_subdirectory(sim)
add_subdirectory(support)
add_subdirectory(daemon)
add_subdirectory(fuzz)
add_subdirectory(threads)
add_subdirectory(client)
add_subdirectory(contract)
add_subdirectory(gpu)
add_subdirectory(bench)

# tests/deploy builds these against an installed commpool. This is so that clang-tidy knows them.
add_library(commpool_consumer OBJECT EXCLUDE_FROM_ALL
  deploy/consumer/steps.c deploy/consumer/steps.cc)
target_link_libraries(commpool_consumer PRIVATE commpool)
