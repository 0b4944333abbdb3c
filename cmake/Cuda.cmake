# Finds the CUDA Toolkit, and sets PINION_HAS_CUDA.

set(PINION_WITH_CUDA AUTO CACHE STRING "Build the cuda driver: ON, OFF, or AUTO if nvcc is found")

set(PINION_HAS_CUDA OFF)
if(PINION_WITH_CUDA AND NOT PINION_SANITIZE)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER AND CMAKE_VERSION VERSION_GREATER_EQUAL 3.25.2)  # for C++20 with nvcc
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # the last also as PTX, for later GPUs
    endif()
    enable_language(CUDA)
    find_package(CUDAToolkit 12.1 QUIET)
    set(PINION_HAS_CUDA ${CUDAToolkit_FOUND})
  endif()
  set(missing "The cuda driver needs CUDA Toolkit 12.1 and CMake 3.25.2, or later ones")
  if(NOT PINION_HAS_CUDA AND PINION_WITH_CUDA STREQUAL AUTO)
    message(STATUS "${missing}, so it is not built")
  elseif(NOT PINION_HAS_CUDA)
    message(FATAL_ERROR "${missing}. Put nvcc on PATH, or set CUDACXX.")
  endif()
endif()

# The tests build the same sources against a stand-in for the runtime.
function(pinion_add_cuda_driver_sources target)
  foreach(name calls copy_kernels driver embedding_kernels hash_kernels memory move_kernels streams)
    target_sources(${target} PRIVATE "${PROJECT_SOURCE_DIR}/backend/drivers/cuda/${name}.cpp")
  endforeach()
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_link_libraries(${target} PRIVATE pinion_abi)
  pinion_export_driver_only(${target})
endfunction()

# With a runtime of its own, which PyTorch's neither sees nor replaces.
function(pinion_compile_with_nvcc target)
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/backend/drivers/cuda/nvcc")
  target_link_libraries(${target} PRIVATE CUDA::cudart_static)
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
  set(warnings -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
  if(PINION_WERROR)
    list(APPEND warnings --Werror=all-warnings)
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${warnings}>")
  # Without fused multiply-adds, an embedding's new rows have the CPU's bits.
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>")
  # clang-tidy reads the sources as the tests compile them.
  set_target_properties(${target} PROPERTIES CUDA_STANDARD 20 EXPORT_COMPILE_COMMANDS OFF)
endfunction()
