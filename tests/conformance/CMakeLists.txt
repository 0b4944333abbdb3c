pinion_optimise_lightly()

add_executable(pinion-conformance
  copy_rules.cpp embedding_rules.cpp hash_rules.cpp main.cpp memory_rules.cpp optional_rules.cpp
  pool_rules.cpp stream_rules.cpp subject.cpp)
target_link_libraries(pinion-conformance PRIVATE pinion_runtime GTest::gtest)
install(TARGETS pinion-conformance RUNTIME DESTINATION bin)

if(NOT PINION_BUILD_TESTS)
  return()
endif()

add_test(NAME conformance.host COMMAND pinion-conformance --driver host --devices 2)
add_test(NAME conformance.sim COMMAND pinion-conformance --driver sim)
add_test(NAME conformance.example COMMAND pinion-conformance --driver $<TARGET_FILE:test_driver_minimal>)
add_test(NAME conformance.sim_with_defaults COMMAND pinion-conformance --driver sim
         --option optional_functions=false --option hash_extension=false)

if(PINION_SANITIZE)  # the broken drivers race on purpose
  return()
endif()

add_library(test_driver_broken MODULE broken_driver.cpp)
target_link_libraries(test_driver_broken PRIVATE pinion_runtime)

# The suite must reject the fault, and name the rule that it breaks. The filter only saves time.
# A race can be missed on a busy machine, hence the repeats.
function(expect_rejected fault filter rule)
  add_test(NAME conformance.rejects_${fault} COMMAND pinion-conformance
           --driver $<TARGET_FILE:test_driver_broken> --option fault=${fault} --gtest_filter=${filter}
           --gtest_repeat=3)
  set_tests_properties(conformance.rejects_${fault} PROPERTIES
                       PASS_REGULAR_EXPRESSION "Broken rule: ${rule}")
endfunction()

add_test(NAME conformance.accepts_no_fault COMMAND pinion-conformance
         --driver $<TARGET_FILE:test_driver_broken>)
expect_rejected(ignores_options "Opening.*" "open refuses an option")
expect_rejected(misaligned "*Memory.*" "every allocation is aligned")
expect_rejected(overlapping "*Memory.DoesNotOverlap*" "live allocations do not overlap")
expect_rejected(free_scribbles "*Memory.*" "freeing an allocation leaves the others")
expect_rejected(huge_size_wraps "*Memory.*" "a size that cannot be met is PINION_OUT_OF_MEMORY")
expect_rejected(oom_as_error "*Memory.*" "a size that cannot be met is PINION_OUT_OF_MEMORY")
expect_rejected(no_message "*Memory.*" "a failed call leaves a message")
expect_rejected(short_copy "*Copies.*" "a copy moves every byte")
expect_rejected(long_copy "*Copies.*" "a copy writes nothing outside")
expect_rejected(reordered "Streams.*" "a stream runs its work in order")
expect_rejected(early_stream_query "Streams.*" "a stream is done only when")
expect_rejected(early_stream_wait "Streams.*" "stream_synchronize returns only when")
expect_rejected(early_event_query "Streams.*" "an event is reached only when")
expect_rejected(early_event_wait "Streams.*" "event_synchronize returns only when")
expect_rejected(ignores_wait "Streams.*" "a stream that waits for an event")
expect_rejected(short_fill "Optional.*" "fill repeats its pattern")
expect_rejected(ignores_row_stride "Optional.*" "gather_rows copies row")
expect_rejected(hides_duplicates "Hash.*" "build reports the first repeated key")
expect_rejected(ignores_valid "Hash.*" "lookup gives each query's row")
expect_rejected(ignores_text "Hash.*" "lookup compares strings in full")
expect_rejected(ignores_rows "Hash.*" "append uses the rows that it is given")
