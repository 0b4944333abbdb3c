// What torch_pinion._C needs from the library beyond its public interface and its operators.
//
// To add a call, add one line here and its signature to _C.pyi. This list is compiled twice: the
// library takes each function's address, and the extension takes only its name and type. So the
// library exports one symbol for all of them, and none of its internals.
#pragma once

#include <pinion/export.h>

#include <functional>
#include <string>
#include <tuple>
#include <vector>

#include "backend/hash/vector_path.h"
#include "backend/runtime/table_locks.h"
#include "backend/torch/cuda_bridge.h"
#include "backend/torch/generator.h"
#include "backend/torch/guard.h"
#include "backend/torch/process_state.h"
#include "backend/torch/registration.h"
#include "ops/aten/driver/operators.h"
#include "ops/aten/fallback_counts.h"
#include "ops/aten/on_cpu.h"
#include "ops/cache/cache.h"
#include "ops/device/races.h"
#include "ops/device/register.h"
#include "ops/embedding/core.h"
#include "ops/embedding/shards.h"
#include "ops/embedding/step.h"
#include "ops/files/new_file.h"
#include "ops/graph/graph.h"
#include "ops/graph/node_ids.h"
#include "ops/hash/contents.h"
#include "ops/hash/map.h"
#include "ops/hash/owners.h"
#include "ops/hash/quantized.h"
#include "ops/hash/relabel.h"
#include "ops/hash/table_file.h"
#include "ops/memory/growable.h"
#include "ops/memory/pinning.h"
#include "ops/memory/recycled.h"
#include "ops/memory/sharing.h"

namespace pinion {

struct PythonCalls {
  std::vector<void (*)()> addresses;  // of the functions in the two lists below, in order

  // These take a function of the extension's. The second returns the function that ends the check
  // and describes its races.
  decltype(&pinion::set_wait_wrapper) set_wait_wrapper;
  std::function<std::vector<std::string>()> (*start_race_check)(race_check::Locate locate);
};

PINION_API const PythonCalls& python_calls();

namespace python {

// Wraps a function or method in a lambda, which the extension can name without linking to it.
template <auto kFunction, class Result, class... Args>
auto lambda_for(Result (* /*signature*/)(Args...)) {
  return [](Args... args) -> Result { return kFunction(std::forward<Args>(args)...); };
}

template <auto kMethod, class Result, class Class, class... Args>
auto lambda_for(Result (Class::* /*signature*/)(Args...)) {
  return [](Class& self, Args... args) { return (self.*kMethod)(std::forward<Args>(args)...); };
}

template <auto kFunction>
using Call = decltype(lambda_for<kFunction>(kFunction));

inline std::vector<std::string> device_names(const Runtime& runtime) {
  std::vector<std::string> names;
  for (const auto& device : runtime.devices()) {
    names.push_back(device->name());
  }
  return names;
}

// These keep the GIL.
template <class Add>
void list_quick_calls(const Add& add) {
  add("vector_path",
      [] { return hash::best_vector_path() == hash::VectorPath::kAvx2 ? "AVX2" : "portable"; });
  add("driver_devices", [](const std::string& name) {
    const Driver driver = Driver::load(name);
    const Runtime* running = installed_runtime();  // whose driver must not be opened again
    return running != nullptr && running->driver() == driver ? device_names(*running)
                                                             : device_names(Runtime(driver, {}));
  });
  add("choose_device_name", Call<choose_device_name>());
  add("register_backend", Call<register_quietly>());
  add("in_forked_child", Call<in_forked_child>());
  add("device_count",
      [] { return installed_runtime() != nullptr ? installed_runtime()->device_count() : 0; });
  add("device_name", [](int32_t index) -> std::string { return runtime().device(index).name(); });
  add("runs_on_cuda", Call<runs_on_cuda>());
  add("cpu_addressable", [](int32_t index) { return runtime().device(index).cpu_addressable(); });
  add("generator", [](int32_t index) -> at::Generator {
    runtime().device(index);  // checks the index
    return default_generator(resolve_device(static_cast<c10::DeviceIndex>(index)));
  });
  add("fallback_counts", Call<fallback_counts>());
  add("listed_operators", Call<listed_operators>());
  add("place_stream", [](int32_t index, int64_t id, const std::vector<int32_t>& cores) {
    runtime().device(index).stream(id).place(cores);
  });
  // For tests that talk to a driver directly.
  add("extension_address", [](const std::string& name) {
    return reinterpret_cast<uintptr_t>(runtime().driver().api().get_extension(name.c_str()));
  });

  add("is_kind", Call<hash::is_kind>());
  add("is_time_kind", Call<hash::is_time_kind>());
  add("describe_category", Call<hash::describe_category>());
  add("snapshot", [](const hash::Map& map) { return map.snapshot(); });
  add("handle", [](const hash::Map& map) { return map.handle(); });
  add("create_map", Call<hash::Map::create>());
  add("pause_tables", Call<pause_tables>());
  add("resume_tables", Call<resume_tables>());

  add("is_private_memory", Call<is_private_memory>());
  add("embedding_handle", [](const embedding::Core& core) { return core.handle(); });
  add("release", [](UseLock::ReadGuard& hold) { hold.release(); });
}

// These release the GIL.
template <class Add>
void list_blocking_calls(const Add& add) {
  using hash::Map;
  using hash::TypedTable;
  add("cpu_alias", Call<cpu_alias>());
  add("call_on_cpu", [](c10::Device device, const std::vector<at::Tensor>& tensors,
                        const CpuFunction& run) { return call_on_cpu(device, tensors, run); });
  add("pin_storage", Call<pin_storage>());
  add("unpin_storage", Call<unpin_storage>());
  add("hold_pinned", Call<hold_pinned>());
  add("is_pinned_storage", Call<is_pinned_storage>());
  add("pins_with_cuda", [] { return pinned_space().driver().cuda_extension() != nullptr; });
  add("move_storage", Call<move_storage>());

  add("encode_keys", Call<hash::encode_keys>());
  add("encode_query", Call<hash::encode_query>());
  add("check_kind", [](const Keys& keys, std::string_view kind) { hash::check_kind(keys, kind); });
  add("cast_exactly", [](const hash::Query& query, at::ScalarType dtype) {
    const auto [values, exact] = hash::cast_exactly(query.keys.items, dtype);
    return hash::Query{.keys = values, .valid = hash::both(query.valid, exact)};
  });
  add("take", [](const Keys& keys, const at::Tensor& positions) { return keys.take(positions); });
  add("unique", [](const Keys& keys) {
    const auto [distinct, rows] = hash::relabel(keys);
    return std::tuple(distinct, rows);
  });
  add("owners", Call<hash::owners>());
  add("value_words", Call<hash::value_words>());

  add("validate", Call<hash::validate>());
  add("counts", [](const TypedTable& typed) {
    const hash::Header header = typed.table.header();
    return std::tuple(header.size, header.rows);
  });
  add("keys_at", [](const TypedTable& typed, const at::Tensor& rows) {
    return hash::keys_at(typed.table, rows);
  });
  add("size", [](const Map& map) { return map.snapshot().table.header().size; });
  add("locked", Call<&Map::locked>());
  add("insert", Call<&Map::insert_column>());
  add("erase", Call<&Map::erase_column>());
  add("reserve", Call<&Map::reserve>());
  add("compact", Call<&Map::compact>());
  add("contents", Call<&Map::contents>());
  add("copy_to", Call<&Map::copy_to>());
  add("copy_pinned", Call<&Map::copy_pinned>());
  add("share", Call<&Map::share>());
  add("for_saving", Call<&Map::for_saving>());
  add("for_sending", Call<&Map::for_sending>());

  add("quantize", Call<hash::quantize>());
  add("check_quantized", Call<hash::check_quantized>());
  // Returns the errno of a failure, or 0.
  add("write_file", [](const std::string& path, const hash::TableFile& contents) {
    try {
      hash::write_file(path, contents);
      return 0;
    } catch (const FileError& error) {
      return error.number;
    }
  });
  add("read_file", Call<hash::read_file>());
  add("map_of_file", [](const hash::TableFile& contents) { return contents.map(); });

  using cache::Cache;
  add("create_cache", Call<Cache::create>());
  add("cache_get",
      [](Cache& self, const hash::Query& query, const std::optional<at::Tensor>& fill) {
        return self.get(query, fill ? std::optional(fill->item()) : std::nullopt);
      });
  add("cache_prefetch", Call<&Cache::prefetch>());
  add("cache_invalidate", Call<&Cache::invalidate>());
  add("cache_stats", Call<&Cache::stats>());

  using graph::Graph;
  add("check_column", Call<graph::check_column>());
  add("create_graph", Call<Graph::create>());
  add("add_edges", Call<&Graph::add>());
  add("sample", Call<&Graph::sample>());
  add("graph_nodes", Call<&Graph::nodes>());
  add("list_graph", Call<&Graph::list>());
  add("send_graph", Call<&Graph::send>());
  add("receive_graph", Call<Graph::receive>());

  using embedding::Core;
  add("create_embedding", Call<Core::create>());
  add("embed", Call<&Core::forward>());
  add("empty_rows", [](const at::Tensor& like, int64_t count) {
    return recycled_empty({count, like.size(1)}, like.options());
  });
  add("route", Call<embedding::route>());
  add("check_bags", Call<embedding::check_bags>());
  add("pool_received", Call<embedding::pool_received>());
  add("erase_rows", Call<&Core::erase>());
  add("embedding_keys", Call<&Core::keys>());
  add("embedding_type", Call<&Core::key_type>());
  add("embedding_seed", Call<&Core::seed>());
  add("embedding_stats", Call<&Core::stats>());
  add("move_embedding", Call<&Core::move_to>());
  add("save_embedding", Call<&Core::save>());
  add("entries_of", [](const at::Tensor& weight, const Keys& keys, const std::string& kind) {
    return embedding::entries_of(weight, keys, kind);
  });
  add("load_embedding", Call<&Core::load>());
  add("hold", Call<&Core::read_guard>());
  add("reordered", Call<embedding::reordered>());
  add("initial_state", Call<embedding::initial_state>());
  add("check_step_options", [](const embedding::StepOptions& options) { options.check(); });
  add("step", Call<embedding::step>());
}

}  // namespace python
}  // namespace pinion
