add_library(pinion_ops OBJECT)
# A few groups, so that several cores have work and an edit rebuilds one. Each parses LibTorch's
# headers again, so more groups would slow a first build.
set_target_properties(pinion_ops PROPERTIES UNITY_BUILD_MODE GROUP)
function(add_ops_group group)
  target_sources(pinion_ops PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES UNITY_GROUP ${group})
endfunction()

add_ops_group(device
  aten/aliases.cpp aten/attention.cpp aten/autocast.cpp aten/collective_call.cpp
  aten/collectives.cpp aten/copy.cpp aten/cuda_rules.cpp aten/factories.cpp aten/fallback.cpp
  aten/fallback_counts.cpp aten/fill.cpp aten/nccl.cpp aten/on_cpu.cpp aten/recurrent.cpp
  aten/routing.cpp aten/row_ops.cpp aten/staging.cpp aten/storage_ops.cpp aten/strided_copy.cpp
  aten/views.cpp
  device/indexed.cpp device/observed_operator.cpp device/observer.cpp device/register.cpp
  device/waits.cpp memory/launch_context.cpp memory/packed_copies.cpp memory/pinning.cpp)
add_ops_group(operators
  aten/driver/arguments.cpp aten/driver/compute.cpp aten/driver/guards.cpp aten/driver/launch.cpp
  aten/driver/layer_shapes.cpp aten/driver/operators.cpp aten/driver/overload_group.cpp
  aten/driver/shape_cache.cpp aten/driver/shapes.cpp aten/driver/subscript.cpp aten/forms.cpp
  aten/parts/attention.cpp aten/parts/convolution.cpp aten/parts/parts.cpp aten/parts/rules.cpp
  aten/parts/steps.cpp)
add_ops_group(tables
  c_api/calls.cpp c_api/device.cpp c_api/tables.cpp
  files/archive.cpp files/pickle.cpp
  hash/build.cpp hash/columns.cpp hash/contents.cpp
  hash/gather_kernels.cpp hash/hash_map.cpp hash/hash_tensor.cpp hash/key_types.cpp hash/keys.cpp
  hash/launch.cpp hash/lookup.cpp hash/map.cpp hash/numbers.cpp hash/ops.cpp hash/owners.cpp
  hash/relabel.cpp hash/saved.cpp hash/table.cpp hash/table_kernels.cpp hash/texts.cpp
  hash/updates.cpp
  memory/file_mapping.cpp memory/huge_pages.cpp memory/sharing.cpp)
add_ops_group(embeddings
  embedding/autograd.cpp embedding/bags.cpp embedding/candidates.cpp embedding/changes.cpp
  embedding/deferred.cpp
  embedding/gradients.cpp embedding/history.cpp embedding/ids.cpp embedding/index.cpp
  embedding/kernels.cpp embedding/loans.cpp embedding/lookups.cpp embedding/modules.cpp
  embedding/nulls.cpp embedding/ops.cpp embedding/optimizers.cpp embedding/pool_launches.cpp
  embedding/preview.cpp  embedding/recent_calls.cpp embedding/row_change.cpp embedding/saved.cpp
  embedding/step.cpp embedding/step_launches.cpp embedding/table.cpp embedding/table_checkpoints.cpp
  embedding/table_gradients.cpp memory/growable.cpp memory/recycled.cpp)
add_ops_group(shards
  shards/inputs.cpp shards/packing.cpp shards/plan.cpp shards/replies.cpp shards/requests.cpp
  shards/route.cpp)
add_ops_group(graphs_and_serving
  cache/cache.cpp cache/row_mover.cpp files/safetensors.cpp hash/quantized.cpp hash/table_file.cpp
  graph/graph.cpp graph/neighbor_sampler.cpp graph/node_ids.cpp graph/sampling.cpp
  graph/timestamp_encoding.cpp serving/publisher.cpp serving/table_parts.cpp serving/served.cpp)
target_compile_definitions(pinion_ops PRIVATE PINION_VERSION="${PROJECT_VERSION}")
target_include_directories(pinion_ops PUBLIC include)
target_link_libraries(pinion_ops PUBLIC pinion_backend_torch pinion_graph pinion_serving)
pinion_hide_symbols(pinion_ops)

# The one library that programs load. It holds all lower layers, so that their state exists once.
# PyTorch keeps pointers into it, so it is never unloaded.
add_library(pinion_torch SHARED)
target_link_libraries(pinion_torch
  PUBLIC pinion_abi Pinion::libtorch "$<BUILD_INTERFACE:pinion_backend_headers>"
  PRIVATE pinion_ops)
target_compile_features(pinion_torch PUBLIC cxx_std_20)
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
target_link_options(pinion_torch PRIVATE
  "LINKER:--version-script=${exports}" LINKER:-Bsymbolic-functions,--no-undefined,-z,nodelete)
set_target_properties(pinion_torch PROPERTIES LINK_DEPENDS "${exports}")
# For a process that has not loaded LibTorch already. A wheel's lies beside it.
if(SKBUILD)
  set_target_properties(pinion_torch PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/../../torch/lib")
else()
  set_target_properties(pinion_torch PROPERTIES INSTALL_RPATH "$ORIGIN" INSTALL_RPATH_USE_LINK_PATH ON)
endif()
pinion_publish(pinion_torch torch PinionTorchTargets include)
