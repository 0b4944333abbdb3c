pinion_optimise_lightly()

add_executable(pinion-conformance
  main.cpp numbers.cpp sparse.cpp subject.cpp tables.cpp trial.cpp
  opening_rules.cpp memory_rules.cpp copy_rules.cpp stream_rules.cpp timing_rules.cpp
  registration_rules.cpp fill_rules.cpp row_rules.cpp strided_rules.cpp cast_rules.cpp
  hash_rules.cpp lookup_rules.cpp large_hash_rules.cpp pool_rules.cpp step_rules.cpp
  expand_rules.cpp initialize_rules.cpp batch_rules.cpp large_embedding_rules.cpp
  operator_rules.cpp allocator_rules.cpp)
target_link_libraries(pinion-conformance PRIVATE pinion_runtime GTest::gtest)
install(TARGETS pinion-conformance RUNTIME DESTINATION bin)

if(NOT PINION_BUILD_TESTS)
  return()
endif()

# `sim` backs only the pages that are touched, so it can have room for the group `Large`.
set(sim_memory memory=68719476736)

# A sanitizer would shadow the gigabytes that `Large` maps, and take minutes over its counts.
function(add_conformance_test name)
  if(PINION_SANITIZE)
    list(APPEND ARGN --gtest_filter=-Large.*)
  endif()
  add_test(NAME conformance.${name} COMMAND pinion-conformance ${ARGN})
endfunction()

add_conformance_test(host --driver host --devices 2)
add_conformance_test(sim --driver sim --option ${sim_memory})
add_conformance_test(example --driver $<TARGET_FILE:test_driver_minimal>)
add_conformance_test(sim_with_defaults --driver sim --option ${sim_memory}
                     --option optional_functions=false --option hash_extension=false)
add_conformance_test(cuda_stand_in --driver $<TARGET_FILE:test_driver_cuda>)

if(NOT PINION_SANITIZE)  # the broken drivers race on purpose
  add_subdirectory(faults)
endif()
