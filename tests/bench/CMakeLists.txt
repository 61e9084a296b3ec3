# A time measured without optimisation, or under a sanitizer, says nothing.
if(NOT CMAKE_BUILD_TYPE MATCHES "^Rel")
  return()
endif()

find_package(benchmark REQUIRED)

function(commpool_benchmark name)
  add_executable(${name} ${name}.cc)
  target_link_libraries(${name} PRIVATE ${ARGN} commpool_common benchmark::benchmark)
  commpool_optimize(2 ${name})
endfunction()

commpool_benchmark(acquire_bench commpool)
commpool_benchmark(lease_bench commpool commpool_session)
commpool_benchmark(grant_bench commpool_session)
commpool_benchmark(warm_bench commpool)
commpool_benchmark(packing_bench commpool commpool_packing_problems)
commpool_benchmark(crowd commpool_session)
