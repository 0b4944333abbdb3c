# The reader, with the file and key code that libpinion_torch shares with it.
add_library(pinion_serving_objects OBJECT
  ../files/contents.cpp ../files/header.cpp ../files/mapping.cpp ../files/new_file.cpp
  ../keys/kinds.cpp ../keys/words.cpp
  c_api.cpp folder.cpp lookup.cpp reader.cpp shard.cpp version.cpp)
target_include_directories(pinion_serving_objects PUBLIC include)
target_link_libraries(pinion_serving_objects
  PUBLIC pinion_embedding Threads::Threads PRIVATE pinion_file_libraries)
pinion_hide_symbols(pinion_serving_objects)

# It installs handlers for signals and forks, so it is never unloaded.
add_library(pinion_serving SHARED)
target_link_libraries(pinion_serving PUBLIC pinion_abi PRIVATE pinion_serving_objects)
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
target_link_options(pinion_serving PRIVATE
  "LINKER:--version-script=${exports}"
  LINKER:--gc-sections,-Bsymbolic-functions,--no-undefined,-z,nodelete)
set_target_properties(pinion_serving PROPERTIES LINK_DEPENDS "${exports}")
pinion_publish(pinion_serving serving PinionTargets include)
