# The parts of the backend that need no LibTorch.

add_library(pinion_abi INTERFACE)
target_include_directories(pinion_abi INTERFACE abi)

add_library(pinion_hash STATIC hash/cpu_build.cpp hash/cpu_lookup.cpp)
target_include_directories(pinion_hash PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(pinion_hash PUBLIC pinion_abi)

add_library(pinion_driver_host MODULE
  drivers/host/driver.cpp drivers/host/pages.cpp drivers/host/work_queue.cpp)
target_link_libraries(pinion_driver_host PRIVATE pinion_hash Threads::Threads)
install(TARGETS pinion_driver_host LIBRARY DESTINATION lib)

# A driver exports pinion_driver() and nothing else of ours.
set_target_properties(pinion_hash pinion_driver_host PROPERTIES
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

add_library(pinion_runtime STATIC
  runtime/device.cpp runtime/driver.cpp runtime/driver_memory.cpp runtime/runtime.cpp
  runtime/stream.cpp)
target_link_libraries(pinion_runtime PUBLIC pinion_abi pinion_allocator PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(pinion_runtime pinion_driver_host)
