# The cuda driver's own sources over a stand-in for the CUDA runtime. None of this is installed.

pinion_optimise_lightly()

add_library(test_cuda_runtime SHARED memory.cpp runtime.cpp)
target_include_directories(test_cuda_runtime PUBLIC include)
target_link_libraries(test_cuda_runtime PRIVATE pinion_driver_common)

add_library(test_driver_cuda MODULE)
pinion_add_cuda_driver_sources(test_driver_cuda)
target_link_libraries(test_driver_cuda PRIVATE test_cuda_runtime)
# As on the GPU, kernels read memory in whatever type moves it best.
target_compile_options(test_driver_cuda PRIVATE -fno-strict-aliasing -ffp-contract=off)

function(add_cuda_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test_cuda_runtime GTest::gtest_main)
  target_compile_definitions(${name} PRIVATE CUDA_DRIVER="$<TARGET_FILE:test_driver_cuda>")
  add_dependencies(${name} test_driver_cuda)
endfunction()

add_cuda_program(cuda_driver_test driver_test.cpp)
target_link_libraries(cuda_driver_test PRIVATE pinion_runtime)
add_test(NAME cuda_driver_test COMMAND cuda_driver_test)
if(PINION_WITH_TORCH)
  add_cuda_program(cuda_torch_test aliases_test.cpp backend.cpp embedding_test.cpp tensors_test.cpp)
  target_link_libraries(cuda_torch_test PRIVATE pinion_ops)
  # A process for each suite, as registration is for life.
  foreach(suite CudaAliases CudaBesideHost CudaEmbedding CudaTensors)
    add_test(NAME ${suite} COMMAND cuda_torch_test --gtest_filter=${suite}.*)
  endforeach()
endif()
