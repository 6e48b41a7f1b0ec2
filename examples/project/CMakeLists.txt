cmake_minimum_required(VERSION 3.14)
project(frames C)
find_package(MPI REQUIRED COMPONENTS C)

add_library(frames frames.c)
foreach(program unit pingpong ring)
  add_executable(${program} ${program}.c)
  target_link_libraries(${program} frames)
endforeach()
target_link_libraries(ring MPI::MPI_C)

enable_testing()
add_test(NAME intact COMMAND unit intact)
add_test(NAME damaged COMMAND unit damaged)
