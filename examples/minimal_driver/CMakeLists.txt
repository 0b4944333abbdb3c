cmake_minimum_required(VERSION 3.25)
project(MinimalDriver LANGUAGES C)

find_package(Pinion 0.1 REQUIRED COMPONENTS driver)
add_library(minimal MODULE driver.c)
target_link_libraries(minimal PRIVATE Pinion::driver)

add_library(with_relu MODULE with_relu.c)
target_link_libraries(with_relu PRIVATE Pinion::driver)
