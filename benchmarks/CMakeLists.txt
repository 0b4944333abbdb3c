# Boost is optional: the source looks for its header, and the benchmark skips it if there is none.
add_library(pinion_bench_peers MODULE peers.cpp)
target_link_libraries(pinion_bench_peers PRIVATE pinion_backend_torch)

find_package(Boost 1.81 CONFIG QUIET)
if(Boost_FOUND)
  target_link_libraries(pinion_bench_peers PRIVATE Boost::headers)
endif()

add_executable(pinion_bench_allocator allocator.cpp)
target_link_libraries(pinion_bench_allocator PRIVATE pinion_runtime Pinion::libtorch)

function(add_gpu_peers target)
  add_library(${target} MODULE ${ARGN})
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_link_libraries(${target} PRIVATE pinion_abi)
endfunction()

if(PINION_HAS_CUDA)
  # A source has one language in each folder, so nvcc gets it through another file.
  file(CONFIGURE OUTPUT gpu_peers.cu CONTENT "#include \"benchmarks/gpu_peers.cpp\"\n")
  add_gpu_peers(pinion_bench_gpu_peers "${CMAKE_CURRENT_BINARY_DIR}/gpu_peers.cu")
  pinion_compile_with_nvcc(pinion_bench_gpu_peers)
endif()
if(PINION_BUILD_TESTS)
  add_gpu_peers(test_gpu_peers gpu_peers.cpp)
  target_link_libraries(test_gpu_peers PRIVATE test_cuda_runtime)
endif()

if(PINION_HAS_OPENCL)
  add_library(pinion_bench_opencl_peers MODULE opencl_peers.cpp)
  target_compile_definitions(pinion_bench_opencl_peers PRIVATE CL_TARGET_OPENCL_VERSION=120)
  target_link_libraries(pinion_bench_opencl_peers PRIVATE OpenCL::OpenCL ${CMAKE_DL_LIBS})
endif()
