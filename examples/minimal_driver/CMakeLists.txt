cmake_minimum_required(VERSION 3.25)
project(MinimalDriver LANGUAGES C)

if(SKBUILD)  # pip is building the package, so Pinion's headers are in that Python
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import torch_pinion; print(torch_pinion.cmake_prefix_path)"
    OUTPUT_VARIABLE Pinion_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()

find_package(Pinion 0.1 REQUIRED COMPONENTS driver)
add_library(minimal MODULE driver.c)
target_link_libraries(minimal PRIVATE Pinion::driver)
install(TARGETS minimal LIBRARY DESTINATION pinion_minimal)

add_library(with_relu MODULE with_relu.c)
target_link_libraries(with_relu PRIVATE Pinion::driver)
