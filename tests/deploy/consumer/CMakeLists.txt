# A user's project, built against an installed commpool.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

find_package(commpool 0.1 REQUIRED)
add_executable(steps steps.cc)
target_link_libraries(steps PRIVATE commpool::commpool)
