# The parts of the backend that need no LibTorch.

add_library(pinion_abi INTERFACE)
pinion_publish(pinion_abi driver PinionTargets abi)

# The backend's part of Pinion::torch's headers.
add_library(pinion_backend_headers INTERFACE)
target_include_directories(pinion_backend_headers INTERFACE include)
if(PINION_WITH_TORCH)
  install(DIRECTORY include/pinion DESTINATION include)
endif()

add_library(pinion_hash STATIC
  hash/cpu_audit.cpp hash/cpu_build.cpp hash/cpu_erase.cpp hash/cpu_insert.cpp hash/cpu_lookup.cpp
  hash/cpu_rehash.cpp hash/cpu_text.cpp hash/cpu_unique.cpp)
target_include_directories(pinion_hash PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(pinion_hash PUBLIC pinion_abi)
# These kernels are tuned one by one, and their headers are cheap.
set_target_properties(pinion_hash PROPERTIES UNITY_BUILD OFF)
pinion_optimise_when_sanitized(pinion_hash)

add_library(pinion_embedding STATIC
  embedding/cpu_group.cpp embedding/cpu_initialize.cpp embedding/cpu_pool.cpp
  embedding/cpu_quantized.cpp embedding/cpu_step.cpp embedding/hot_rows.cpp embedding/usage.cpp)
target_include_directories(pinion_embedding PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(pinion_embedding PUBLIC pinion_hash)
# The first three let loops vectorise. Without the last, results would depend on the processor.
target_compile_options(pinion_embedding PRIVATE
  -fopenmp-simd -fno-math-errno -fno-trapping-math -ffp-contract=off)
target_compile_options(pinion_embedding PRIVATE -ffunction-sections)  # the reader needs only some
if(PINION_SANITIZE)  # each inlined copy of a kernel would be instrumented again
  target_compile_options(pinion_embedding PRIVATE -fno-inline)
endif()
pinion_optimise_when_sanitized(pinion_embedding)

add_library(pinion_graph STATIC
  graph/adjacency.cpp graph/array.cpp graph/choice.cpp graph/node_set.cpp graph/packing.cpp
  graph/sample.cpp)
target_link_libraries(pinion_graph PUBLIC pinion_hash)
pinion_optimise_when_sanitized(pinion_graph)

add_library(pinion_driver_common STATIC drivers/common/work_queue.cpp)
target_link_libraries(pinion_driver_common PUBLIC pinion_embedding pinion_hash Threads::Threads)

add_library(pinion_driver_host MODULE drivers/host/driver.cpp)
add_library(pinion_driver_sim MODULE
  drivers/sim/address_space.cpp drivers/sim/driver.cpp drivers/sim/embedding_kernels.cpp
  drivers/sim/hash_kernels.cpp drivers/sim/kernels.cpp drivers/sim/machine.cpp)
set(drivers pinion_driver_host pinion_driver_sim)
foreach(driver ${drivers})
  target_link_libraries(${driver} PRIVATE pinion_driver_common)
  pinion_export_driver_only(${driver})
endforeach()
install(TARGETS ${drivers} LIBRARY DESTINATION lib)

add_library(pinion_runtime STATIC
  runtime/device.cpp runtime/driver.cpp runtime/driver_memory.cpp runtime/hash_tables.cpp
  runtime/locked_memory_tracker.cpp runtime/numa.cpp runtime/pinned_space.cpp runtime/runtime.cpp
  runtime/partial_lookup.cpp runtime/partial_download.cpp
  runtime/stream.cpp runtime/table_locks.cpp runtime/transfers.cpp runtime/use_lock.cpp)
target_link_libraries(pinion_runtime
  PUBLIC pinion_allocator pinion_backend_headers pinion_embedding pinion_hash
  PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(pinion_runtime ${drivers})

add_library(pinion_races STATIC
  races/history.cpp races/host_copies.cpp races/imports.cpp races/lane.cpp races/page_watch.cpp
  races/region.cpp races/report.cpp races/system_calls.cpp)
target_link_libraries(pinion_races PUBLIC pinion_allocator PRIVATE ${CMAKE_DL_LIBS})

pinion_hide_symbols(
  pinion_embedding pinion_graph pinion_hash pinion_driver_common pinion_runtime pinion_races)

if(PINION_WITH_SERVING)
  add_subdirectory(serving)
endif()
if(PINION_HAS_CUDA)
  add_subdirectory(drivers/cuda)
endif()
if(PINION_HAS_OPENCL)
  add_subdirectory(drivers/opencl)
endif()
