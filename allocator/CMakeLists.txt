add_library(pinion_allocator STATIC block_map.cpp pool.cpp range_index.cpp)
target_include_directories(pinion_allocator PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(pinion_allocator PUBLIC Threads::Threads)
