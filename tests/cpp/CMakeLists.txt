pinion_optimise_lightly()

function(pinion_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

# One program, as GoogleTest's templates are most of what a small one costs to compile.
pinion_add_test(core_test
  SOURCES abi_test.cpp background_copy_test.cpp driver_test.cpp embedding_kernels_test.cpp
          graph_test.cpp hash_kernels_test.cpp hash_updates_test.cpp partial_lookup_test.cpp
          pinned_space_test.cpp pool_test.cpp races_test.cpp runtime_test.cpp stress_test.cpp
          table_locks_test.cpp work_queue_test.cpp
  LIBRARIES pinion_driver_common pinion_graph pinion_races pinion_runtime)
if(PINION_WITH_SERVING)
  target_sources(core_test PRIVATE file_header_test.cpp serving_test.cpp)
  target_link_libraries(core_test PRIVATE pinion_serving_objects)
  target_compile_definitions(core_test PRIVATE FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
endif()
if(PINION_WITH_TORCH)
  pinion_add_test(torch_test
    SOURCES c_api_test.cpp embedding_test.cpp sampler_test.cpp saving_test.cpp torch_test.cpp
    LIBRARIES Pinion::torch)
  target_include_directories(torch_test PRIVATE "${PROJECT_SOURCE_DIR}")
endif()

# Drivers for other tests to load: the example, and variants of it.
set(example "${PROJECT_SOURCE_DIR}/examples/minimal_driver/driver.c")
add_library(test_driver_minimal MODULE "${example}")
target_link_libraries(test_driver_minimal PRIVATE pinion_abi)

add_library(renamed_example OBJECT "${example}")
target_compile_definitions(renamed_example PRIVATE pinion_driver=example_driver)
target_link_libraries(renamed_example PUBLIC pinion_abi)
foreach(variant addressable future)
  add_library(test_driver_${variant} MODULE patched_driver.c)
  target_link_libraries(test_driver_${variant} PRIVATE renamed_example)
endforeach()
target_compile_definitions(test_driver_addressable PRIVATE TEST_ABI_MAJOR=PINION_ABI_MAJOR)
target_compile_definitions(test_driver_future PRIVATE TEST_ABI_MAJOR=99)
add_library(test_driver_scripted MODULE scripted_driver.c)
target_link_libraries(test_driver_scripted PRIVATE renamed_example)
add_library(test_driver_relu MODULE ../../examples/minimal_driver/with_relu.c)
target_link_libraries(test_driver_relu PRIVATE pinion_abi)
foreach(variant older declining)
  add_library(test_driver_${variant} MODULE unbatched_driver.c)
  target_link_libraries(test_driver_${variant} PRIVATE pinion_abi ${CMAKE_DL_LIBS})
  target_compile_definitions(test_driver_${variant} PRIVATE SIM_DRIVER="$<TARGET_FILE:pinion_driver_sim>")
endforeach()
target_compile_definitions(test_driver_declining PRIVATE TEST_DECLINES)

# A driver as a vendor built it for each released interface.
foreach(minor 0 1)
  set(driver test_driver_released_${minor})
  add_library(released_example_${minor} OBJECT "${example}")
  target_compile_definitions(released_example_${minor} PRIVATE pinion_driver=example_driver)
  target_include_directories(released_example_${minor} PUBLIC ../fixtures/driver_1.${minor})
  add_library(${driver} MODULE released_driver.c)
  target_link_libraries(${driver} PRIVATE released_example_${minor})
  target_compile_definitions(core_test PRIVATE RELEASED_DRIVER_${minor}="$<TARGET_FILE:${driver}>")
  add_dependencies(core_test ${driver})
endforeach()

# test_package.py builds the examples against an installation. This tells clang-tidy how.
if(PINION_WITH_TORCH)
  add_library(examples OBJECT EXCLUDE_FROM_ALL
    ../../examples/allocator/reuse.cpp ../../examples/c/lookup.c ../../examples/cpp/features.cpp
    ../../examples/cpp/sampling.cpp ../../examples/cpp/scoring.cpp ../../examples/cpp/training.cpp
    ../../examples/serving/live.c ../../examples/serving/serve.c)
  set_target_properties(examples PROPERTIES UNITY_BUILD OFF)
  target_link_libraries(examples PRIVATE Pinion::allocator Pinion::serving Pinion::torch)
endif()
