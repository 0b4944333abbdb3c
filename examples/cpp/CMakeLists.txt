cmake_minimum_required(VERSION 3.25)
project(Features LANGUAGES CXX)

find_package(Pinion 0.1 REQUIRED COMPONENTS torch)
add_executable(features features.cpp)
target_link_libraries(features PRIVATE Pinion::torch)

add_executable(training training.cpp)
target_link_libraries(training PRIVATE Pinion::torch)

add_executable(sampling sampling.cpp)
target_link_libraries(sampling PRIVATE Pinion::torch)

# The compiled model needs Pinion's operators, which the program never calls by name, and finds
# LibTorch's other libraries through the program's own search path.
add_executable(scoring scoring.cpp)
target_link_libraries(scoring PRIVATE Pinion::torch)
target_link_options(scoring PRIVATE LINKER:--no-as-needed,--disable-new-dtags)
