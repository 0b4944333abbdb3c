# Like a vendor's driver, this one gets Pinion's installed headers and none of its libraries.

add_library(pinion_driver_opencl MODULE
  buffers.cpp driver.cpp embedding.cpp hash.cpp kernel.cpp memory.cpp moves.cpp platform.cpp
  status.cpp streams.cpp strided.cpp timeline.cpp)
pinion_embed_opencl(pinion_driver_opencl
  batch.cl embedding.cl halves.cl hash_changes.cl hash_lookup.cl lanes.cl moves.cl prelude.cl
  strided.cl "${PROJECT_SOURCE_DIR}/backend/abi/pinion/embedding_initializer.h"
  "${PROJECT_SOURCE_DIR}/backend/abi/pinion/hash_layout.h")
add_subdirectory(operators)

target_compile_definitions(pinion_driver_opencl PRIVATE CL_TARGET_OPENCL_VERSION=120)
target_link_libraries(pinion_driver_opencl PRIVATE Pinion::driver OpenCL::OpenCL Threads::Threads)
pinion_export_driver_only(pinion_driver_opencl)
add_dependencies(pinion_runtime pinion_driver_opencl)
install(TARGETS pinion_driver_opencl LIBRARY DESTINATION lib)
