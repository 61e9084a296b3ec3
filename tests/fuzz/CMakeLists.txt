if(NOT COMMPOOL_DAEMON)
  return()
endif()

find_package(ZLIB REQUIRED)

# Only the preset "fuzz" links them. Other builds only know of them, so that they are linted.
foreach(name session record)
  if(COMMPOOL_FUZZ)
    add_executable(${name}_fuzzer ${name}_fuzzer.cc)
    target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${name}_fuzzer OBJECT EXCLUDE_FROM_ALL ${name}_fuzzer.cc)
  endif()
  target_link_libraries(${name}_fuzzer PRIVATE commpool_engine commpool_ledger_invariants)
endforeach()
target_sources(session_fuzzer PRIVATE session_script.cc)
target_link_libraries(record_fuzzer PRIVATE ZLIB::ZLIB)
