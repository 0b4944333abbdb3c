# Uses the system's GoogleTest. Only where there is none does it fetch one; to build offline, set
# FETCHCONTENT_SOURCE_DIR_GOOGLETEST to a copy of its sources.
include(FetchContent)
FetchContent_Declare(googletest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  DOWNLOAD_EXTRACT_TIMESTAMP ON
  SYSTEM
  FIND_PACKAGE_ARGS NAMES GTest)
set(BUILD_GMOCK OFF)
set(INSTALL_GTEST OFF)
FetchContent_MakeAvailable(googletest)
