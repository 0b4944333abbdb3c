# The two header-only libraries of Pinion's files: nlohmann/json and xxHash. The system's are used. If
# there are none, pinned copies are downloaded; to build offline, put their headers on
# CMAKE_INCLUDE_PATH.
include(FetchContent)

add_library(pinion_file_libraries INTERFACE)

# Only the archives' headers are used, and those are the same on every processor.
function(pinion_use_headers name header archive sha256)
  find_path(PINION_${name}_INCLUDE_DIR ${header})
  set(folder "${PINION_${name}_INCLUDE_DIR}")
  if(NOT folder)
    message(STATUS "${header} was not found, so ${archive} is downloaded")
    FetchContent_Declare(${name}
      URL https://conda.anaconda.org/conda-forge/linux-64/${archive}
      URL_HASH SHA256=${sha256}
      DOWNLOAD_EXTRACT_TIMESTAMP ON)
    FetchContent_MakeAvailable(${name})
    FetchContent_GetProperties(${name} SOURCE_DIR unpacked)
    set(folder "${unpacked}/include")
  endif()
  target_include_directories(pinion_file_libraries SYSTEM INTERFACE "${folder}")
endfunction()

pinion_use_headers(JSON nlohmann/json.hpp nlohmann_json-3.11.2-h27087fc_0.tar.bz2
  55ac71e0431267b30b3bc9ea0238d1b9dc69644938d213511749c71b91506a7b)
pinion_use_headers(XXHASH xxhash.h xxhash-0.8.0-h7f98852_3.tar.bz2
  c048c715b63fff3b8d9521d08f67ddda97bdd346c4ae71f54eda24f634695962)
