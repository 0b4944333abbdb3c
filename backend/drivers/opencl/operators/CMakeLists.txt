target_sources(pinion_driver_opencl PRIVATE
  call.cpp elementwise.cpp gathers.cpp indices.cpp losses.cpp nonzero.cpp operators.cpp
  pooling.cpp products.cpp programs.cpp random.cpp reductions.cpp scatters.cpp softmax.cpp)
pinion_embed_opencl(pinion_driver_opencl
  elementwise.cl gathers.cl losses.cl nonzero.cl pooling.cl products.cl random.cl reductions.cl
  scatters.cl tensors.cl)

if(CLBlast_FOUND)
  target_sources(pinion_driver_opencl PRIVATE clblast.cpp)
  target_compile_definitions(pinion_driver_opencl PRIVATE PINION_HAS_CLBLAST)
  target_link_libraries(pinion_driver_opencl PRIVATE clblast)
endif()
