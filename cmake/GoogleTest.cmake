# Uses the system's GoogleTest. If there is none and the tests are wanted, it fetches one; to build
# offline, set FETCHCONTENT_SOURCE_DIR_GOOGLETEST to a copy of its sources.
find_package(GTest QUIET)
if(NOT GTest_FOUND AND PINION_BUILD_TESTS)
  include(FetchContent)
  FetchContent_Declare(googletest
    URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
    DOWNLOAD_EXTRACT_TIMESTAMP ON
    SYSTEM)
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  FetchContent_MakeAvailable(googletest)
elseif(NOT GTest_FOUND)
  message(STATUS "GoogleTest was not found, so pinion-conformance is not built")
endif()
