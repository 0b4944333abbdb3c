cmake_minimum_required(VERSION 3.25)
project(Serving C)

find_package(Pinion REQUIRED COMPONENTS serving)

foreach(name live serve)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE Pinion::serving m)
endforeach()
