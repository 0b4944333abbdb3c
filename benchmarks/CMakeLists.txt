# Boost is optional: the source looks for its header, and the benchmark skips it if there is none.
add_library(pinion_bench_peers MODULE peers.cpp)
target_link_libraries(pinion_bench_peers PRIVATE pinion_torch)

find_package(Boost 1.81 CONFIG QUIET)
if(Boost_FOUND)
  target_link_libraries(pinion_bench_peers PRIVATE Boost::headers)
endif()

add_executable(pinion_bench_allocator allocator.cpp)
target_link_libraries(pinion_bench_allocator PRIVATE pinion_runtime pinion_libtorch)
