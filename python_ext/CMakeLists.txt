find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

Python_add_library(_C MODULE WITH_SOABI
  arrow.cpp bind_calls.cpp builtin_types.cpp module.cpp objects.cpp races.cpp)
pinion_hide_symbols(_C)
# PyTorch's wheels bring the pybind11 that they were built with; conda's leave it to its own package.
if(NOT EXISTS "${torch_root}/include/pybind11")
  find_package(pybind11 CONFIG REQUIRED)
  target_link_libraries(_C PRIVATE pybind11::headers)
endif()
pinion_find_libtorch_library("${torch_root}" torch_python torch_python)
target_include_directories(_C PRIVATE
  "${PROJECT_SOURCE_DIR}" "$<TARGET_PROPERTY:pinion_allocator,INTERFACE_INCLUDE_DIRECTORIES>")
target_link_libraries(_C PRIVATE pinion_torch "${torch_python}")
# LibTorch needs no path: the package imports torch first.
set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS _C LIBRARY DESTINATION .)

file(CONFIGURE OUTPUT _build_info.py CONTENT
  "VERSION = \"${PROJECT_VERSION}\"\nTORCH_VERSION = \"${PINION_TORCH_VERSION}\"\n")
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_build_info.py" DESTINATION .)
