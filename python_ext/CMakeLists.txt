find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

Python_add_library(_C MODULE WITH_SOABI
  arrow.cpp device.cpp embeddings.cpp graphs.cpp memory.cpp module.cpp objects.cpp
  races.cpp serving.cpp stacks.cpp stand_in.cpp tables.cpp)
# Most of this is pybind11's templates, which gain nothing from a longer optimisation.
target_compile_options(_C PRIVATE "$<$<CONFIG:Release>:-O2>")
pinion_hide_symbols(_C)
# PyTorch's wheels bring the pybind11 that they were built with; conda's leave it to its own package.
if(NOT EXISTS "${torch_root}/include/pybind11")
  find_package(pybind11 CONFIG REQUIRED)
  target_link_libraries(_C PRIVATE pybind11::headers)
endif()
pinion_find_libtorch_library("${torch_root}" torch_python torch_python)
target_include_directories(_C PRIVATE
  "${PROJECT_SOURCE_DIR}" "$<TARGET_PROPERTY:pinion_allocator,INTERFACE_INCLUDE_DIRECTORIES>")
target_link_libraries(_C PRIVATE pinion_serving pinion_torch "${torch_python}")
# LibTorch needs no path: the package imports torch first.
set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS _C LIBRARY DESTINATION .)

# Only type checkers read the stubs, so a machine without the generator can still build.
execute_process(COMMAND "${Python_EXECUTABLE}" -c "import pybind11_stubgen"
                RESULT_VARIABLE lacks_stubgen ERROR_QUIET)
if(NOT lacks_stubgen)
  add_custom_command(TARGET _C POST_BUILD VERBATIM
    COMMAND "${CMAKE_COMMAND}" -E env TORCH_DEVICE_BACKEND_AUTOLOAD=0 "${Python_EXECUTABLE}"
            "${PROJECT_SOURCE_DIR}/cmake/write_stubs.py" $<TARGET_FILE_DIR:_C>)
  install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_C.pyi" DESTINATION .)
endif()

file(CONFIGURE OUTPUT _build_info.py CONTENT
  "VERSION = \"${PROJECT_VERSION}\"\nTORCH_VERSION = \"${PINION_TORCH_VERSION}\"\n")
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_build_info.py" DESTINATION .)
