# The suite's own test: it passes the driver here, and rejects each fault that is planted in it.

add_library(test_driver_broken SHARED
  broken_driver.cpp casts.cpp opening_faults.cpp memory_faults.cpp stream_faults.cpp
  move_faults.cpp strided_faults.cpp cast_faults.cpp hash_faults.cpp lookup_faults.cpp
  batch_faults.cpp embedding_faults.cpp)
target_link_libraries(test_driver_broken PRIVATE pinion_runtime)
# The work is done in `sim`, and hundreds of faults are slow to optimise.
target_compile_options(test_driver_broken PRIVATE -O0)
# So that its copy of the runtime is its own, and binding it costs each of the runs little.
target_link_options(test_driver_broken PRIVATE LINKER:-Bsymbolic)

add_executable(conformance_faults_test faults_test.cpp)
target_include_directories(conformance_faults_test PRIVATE
  "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/backend/abi")
target_link_libraries(conformance_faults_test PRIVATE test_driver_broken GTest::gtest_main)
target_compile_definitions(conformance_faults_test PRIVATE
  SUITE="$<TARGET_FILE:pinion-conformance>" BROKEN_DRIVER="$<TARGET_FILE:test_driver_broken>"
  SIM_MEMORY="${sim_memory}")
add_dependencies(conformance_faults_test pinion-conformance)

add_test(NAME conformance.rejects_each_fault COMMAND conformance_faults_test --gtest_brief=1)
# Its group `Large` is that of conformance.sim.
add_test(NAME conformance.accepts_no_fault COMMAND pinion-conformance
         --driver $<TARGET_FILE:test_driver_broken> --gtest_filter=-Large.*)
