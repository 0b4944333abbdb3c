# Finds OpenCL's headers and loader, and sets PINION_HAS_OPENCL.

set(PINION_WITH_OPENCL AUTO CACHE STRING
    "Build the opencl driver: ON, OFF, or AUTO if OpenCL's headers are found")

set(PINION_HAS_OPENCL OFF)
# A sanitizer reports on the OpenCL implementation too, so such a build has to ask for the driver.
if(PINION_WITH_OPENCL AND NOT (PINION_SANITIZE AND PINION_WITH_OPENCL STREQUAL AUTO))
  find_package(OpenCL 1.2 QUIET)
  set(missing "The opencl driver needs the headers and the loader of OpenCL 1.2 or later")
  if(OpenCL_FOUND)
    set(PINION_HAS_OPENCL ON)
    find_package(CLBlast QUIET)
    if(CLBlast_FOUND)
      # Its package has no version file. Its headers state a version from 1.5.1 on.
      include(CheckCXXSymbolExists)
      set(CMAKE_REQUIRED_LIBRARIES clblast OpenCL::OpenCL)
      check_cxx_symbol_exists(CLBLAST_VERSION_MAJOR clblast_c.h PINION_CLBLAST_HAS_VERSION)
      unset(CMAKE_REQUIRED_LIBRARIES)
      set(CLBlast_FOUND ${PINION_CLBLAST_HAS_VERSION})
    endif()
    if(NOT CLBlast_FOUND)
      message(STATUS "CLBlast 1.5.1 or later was not found, so a GPU's matrix products are staged")
    endif()
  elseif(PINION_WITH_OPENCL STREQUAL AUTO)
    message(STATUS "${missing}, so it is not built")
  else()
    message(FATAL_ERROR "${missing}. Install ocl-icd-opencl-dev, or set OpenCL_ROOT.")
  endif()
endif()

# Embeds files of OpenCL C in `target`. For row_sums.cl, its sources can include "row_sums.cl.h",
# which defines the std::string_view `embedded::row_sums_cl`.
function(pinion_embed_opencl target)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/embedded")
  foreach(file ${ARGN})
    cmake_path(ABSOLUTE_PATH file)
    cmake_path(GET file FILENAME name)
    string(MAKE_C_IDENTIFIER "${name}" identifier)
    file(READ "${file}" text)
    # With #line, a build log names the file and its own line numbers.
    file(CONFIGURE OUTPUT "${folder}/${name}.h" @ONLY CONTENT [[
#pragma once
#include <string_view>
namespace embedded {
inline constexpr std::string_view @identifier@ = R"embedded(
#line 1 "@name@"
@text@)embedded";
}
]])
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${file}")
  endforeach()
  target_include_directories(${target} PRIVATE "${folder}")
endfunction()
