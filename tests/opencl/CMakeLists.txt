# The opencl driver, and the table layout's header that its kernels embed.

if(PINION_SANITIZE STREQUAL thread AND NOT PINION_HAS_OPENCL)  # the layout's test has no threads
  return()
endif()

pinion_optimise_lightly()

# The header as strict C99, with and without the compiler's 128-bit integers.
add_executable(hash_layout_test layout_test.cpp)
foreach(variant wide narrow)
  add_library(layout_in_c_${variant} OBJECT layout_in_c.c)
  set_target_properties(layout_in_c_${variant} PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
  target_compile_options(layout_in_c_${variant} PRIVATE -pedantic-errors)
  target_compile_definitions(layout_in_c_${variant} PRIVATE FIND=find_in_c_${variant})
  target_link_libraries(layout_in_c_${variant} PRIVATE Pinion::driver)
  target_link_libraries(hash_layout_test PRIVATE layout_in_c_${variant})
endforeach()
target_compile_options(layout_in_c_narrow PRIVATE -U__SIZEOF_INT128__)
target_link_libraries(hash_layout_test PRIVATE pinion_hash GTest::gtest_main)
add_test(NAME hash_layout_test COMMAND hash_layout_test)

if(NOT PINION_HAS_OPENCL)
  return()
endif()

add_executable(opencl_test disguise.cpp driver_test.cpp kernels_test.cpp order_test.cpp)
target_link_libraries(opencl_test PRIVATE
  pinion_runtime OpenCL::OpenCL GTest::gtest_main ${CMAKE_DL_LIBS})
target_compile_definitions(opencl_test PRIVATE
  CL_TARGET_OPENCL_VERSION=120 OPENCL_DRIVER="$<TARGET_FILE:pinion_driver_opencl>")
# The driver must find the functions of disguise.cpp before OpenCL's.
set_target_properties(opencl_test PROPERTIES ENABLE_EXPORTS ON)

add_library(test_opencl_counter MODULE counter.cpp)
target_link_libraries(test_opencl_counter PRIVATE OpenCL::OpenCL ${CMAKE_DL_LIBS})
target_link_options(test_opencl_counter PRIVATE LINKER:--no-as-needed)
target_compile_definitions(test_opencl_counter PRIVATE CL_TARGET_OPENCL_VERSION=120)

# A build that demands the driver also demands what its tests need.
if(PINION_WITH_OPENCL STREQUAL AUTO)
  set(if_missing SKIP)
else()
  set(if_missing FAIL)
endif()

add_test(NAME conformance.opencl COMMAND pinion-conformance --driver opencl)
add_test(NAME opencl_test COMMAND opencl_test --gtest_filter=-*UnderOclgrind*)
# Both build their kernels into PoCL's cache, so the second finds them there.
set_tests_properties(conformance.opencl opencl_test PROPERTIES
  ENVIRONMENT "POCL_DEVICES=pthread pthread" RESOURCE_LOCK opencl_cache
  ${if_missing}_REGULAR_EXPRESSION "no OpenCL platform was found")

find_program(PINION_OCLGRIND oclgrind)
if(PINION_SANITIZE)
  return()
elseif(PINION_OCLGRIND)
  add_test(NAME opencl_oclgrind COMMAND "${PINION_OCLGRIND}" --check-api --data-races
           --uninitialized $<TARGET_FILE:opencl_test> --gtest_filter=*UnderOclgrind*)
  set_tests_properties(opencl_oclgrind PROPERTIES FAIL_REGULAR_EXPRESSION "SKIPPED")
else()
  add_test(NAME opencl_oclgrind COMMAND "${CMAKE_COMMAND}" -E echo "This needs oclgrind")
  set_tests_properties(opencl_oclgrind PROPERTIES ${if_missing}_REGULAR_EXPRESSION "needs")
endif()
