include("${PROJECT_SOURCE_DIR}/cmake/GoogleTest.cmake")

function(pinion_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

pinion_add_test(allocator_test SOURCES pool_test.cpp LIBRARIES pinion_allocator)
pinion_add_test(hash_test SOURCES hash_kernels_test.cpp LIBRARIES pinion_hash Threads::Threads)
pinion_add_test(runtime_test
  SOURCES driver_test.cpp runtime_test.cpp work_queue_test.cpp
          "${PROJECT_SOURCE_DIR}/backend/drivers/host/work_queue.cpp"
  LIBRARIES pinion_runtime)
if(PINION_WITH_TORCH)
  pinion_add_test(torch_test SOURCES torch_test.cpp LIBRARIES pinion_torch)
endif()

# Drivers for the Python tests to load.
foreach(variant minimal future opaque)
  add_library(test_driver_${variant} MODULE test_driver.c)
  target_link_libraries(test_driver_${variant} PRIVATE pinion_abi)
endforeach()
target_compile_definitions(test_driver_future PRIVATE TEST_ABI_MAJOR=99)
target_compile_definitions(test_driver_opaque PRIVATE TEST_DEVICE_FLAGS=0)
