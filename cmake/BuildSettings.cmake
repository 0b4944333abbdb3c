# Settings that every target shares.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

# Headers are most of what a source costs, LibTorch's above all, so a target's sources are compiled
# as one. Names in their unnamed namespaces must differ.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
endif()

# The runtime looks for built-in drivers in `lib`, here as in an installation.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

find_program(PINION_CCACHE ccache)
if(PINION_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # With a base folder, copies of the source tree share their results. In depend mode, a miss does
  # not run the preprocessor twice.
  set(CMAKE_CXX_COMPILER_LAUNCHER
    env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" CCACHE_DEPEND=1 "${PINION_CCACHE}")
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;$<$<BOOL:${PINION_WERROR}>:-Werror>>")
if(PINION_SANITIZE)
  add_compile_options(-fsanitize=${PINION_SANITIZE} -fno-sanitize-recover=all -Og -g1)
  add_link_options(-fsanitize=${PINION_SANITIZE})
endif()

find_package(Threads REQUIRED)

function(pinion_hide_symbols)
  set_target_properties(${ARGN} PROPERTIES
    CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endfunction()

# For the folders of tests, which spend far longer in the optimiser than they run.
function(pinion_optimise_lightly)
  if(NOT PINION_SANITIZE)
    add_compile_options("$<$<CONFIG:Release>:-O1>")
  elseif(PINION_SANITIZE STREQUAL thread AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # Every access is still checked. A report leaves out the frames of the tests' own helpers.
    add_compile_options(--param=tsan-instrument-func-entry-exit=0)
  endif()
endfunction()

# For targets that would take longer to run under a sanitizer than to optimise.
function(pinion_optimise_when_sanitized target)
  if(PINION_SANITIZE)
    target_compile_options(${target} PRIVATE -O1)
  endif()
endfunction()

# A driver exports pinion_driver() and nothing else.
function(pinion_export_driver_only target)
  pinion_hide_symbols(${target})
  target_link_options(${target} PRIVATE
    "LINKER:--version-script=${PROJECT_SOURCE_DIR}/backend/drivers/exports.map")
endfunction()

# Makes `target` the package's Pinion::`name`, with the public headers in the folder `headers`.
function(pinion_publish target name export_set headers)
  add_library(Pinion::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  set(folder "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/${headers}>")
  set_property(TARGET ${target} APPEND PROPERTY INCLUDE_DIRECTORIES "${folder}")
  target_include_directories(${target} INTERFACE "${folder}")
  install(DIRECTORY ${headers}/pinion DESTINATION include)
  install(TARGETS ${target} EXPORT ${export_set} DESTINATION lib INCLUDES DESTINATION include)
endfunction()
