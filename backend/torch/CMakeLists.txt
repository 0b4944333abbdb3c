add_library(pinion_backend_torch STATIC
  autograd_threads.cpp cpu_redirect.cpp cuda_bridge.cpp cuda_host_allocator.cpp
  device_allocator.cpp generator.cpp guard.cpp hooks.cpp kernel_trace.cpp memory_history.cpp
  pinned_allocator.cpp process_state.cpp profiling.cpp race_check.cpp registration.cpp
  sync_check.cpp threads.cpp)
target_link_libraries(pinion_backend_torch PUBLIC pinion_races pinion_runtime Pinion::libtorch)
pinion_hide_symbols(pinion_backend_torch)
