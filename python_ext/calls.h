// What torch_pinion._C needs of the library beyond its public interface and its operators.
//
// It is one table, so that the library exports none of its internals. Only a build with the Python
// extension has it, and it changes freely, as the two are built together.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/export.h>
#include <pinion/options.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace pinion {

struct PythonCalls {
  using Tensor = at::Tensor;
  using Optional = std::optional<Tensor>;
  using Tensors = std::vector<Tensor>;  // for a table, the parts of a hash::Table
  using Strings = std::vector<std::string>;
  using Keys = std::tuple<Tensor, Optional>;

  // The machine.
  const char* (*vector_path)();
  Strings (*driver_devices)(const std::string& driver);

  // The device.
  std::string (*choose_device_name)(const std::optional<std::string>& requested);
  Strings (*register_backend)(const Options& options, const std::optional<std::string>& name);
  bool (*in_forked_child)();
  int32_t (*device_count)();
  std::string (*device_name)(int32_t index);
  bool (*runs_on_cuda)();
  bool (*cpu_addressable)(int32_t index);
  at::Generator (*generator)(int32_t index);
  std::map<std::string, int64_t> (*fallback_counts)();
  void (*place_stream)(int32_t index, int64_t id, const std::vector<int32_t>& cores);
  // Returns the function that ends the check and describes its races.
  std::function<Strings()> (*start_race_check)(std::string (*locate)());
  Tensor (*cpu_alias)(const Tensor& tensor);
  Tensors (*call_on_cpu)(c10::Device device, const Tensors& tensors,
                         const std::function<Tensors(Tensors)>& function);
  // For tests that talk to a driver directly.
  uintptr_t (*extension_address)(const std::string& name);
  uintptr_t (*stream_handle)(int32_t index, int64_t id);

  // Pinning in place.
  void (*pin_storage)(const at::Storage& storage);
  void (*unpin_storage)(const at::Storage& storage);
  Tensor (*hold_pinned)(const at::Storage& storage);
  bool (*pins_with_cuda)();
  bool (*is_pinned_storage)(const at::Storage& storage);

  // Keys.
  std::tuple<Tensor, Optional> (*cast_exactly)(const Tensor& numbers, at::ScalarType dtype);
  Keys (*take)(const Tensor& items, const Optional& text, const Tensor& positions);
  std::tuple<Tensor, Optional, Tensor> (*unique)(const Tensor& items, const Optional& text);

  // Tables.
  std::tuple<Tensor, Tensors> (*insert)(const Tensors& table, const Tensor& items,
                                        const Optional& text);
  Tensors (*reserve)(const Tensors& table, int64_t size);
  std::tuple<Tensor, Tensors> (*compact)(const Tensors& table, int64_t capacity);
  Tensors (*rekeyed)(const Tensors& table, const Tensor& numbers, const Tensor& rows);
  Tensors (*build_like)(const Tensors& table, const Tensor& items, const Optional& text,
                        int64_t capacity);
  std::tuple<uint64_t, uint64_t> (*counts)(const Tensors& table);
  Tensor (*live_rows)(const Tensors& table);
  Keys (*keys_at)(const Tensors& table, const Tensor& rows);
  void (*validate)(const Tensors& table, const std::string& kind);

  std::tuple<Tensor, Tensor> (*sample_edges)(const Tensor& starts, const Tensor& nodes,
                                             int64_t fanout, uint64_t seed);
};

PINION_API const PythonCalls& python_calls();

}  // namespace pinion
