#include "python_ext/calls.h"

#include <memory>

#include "backend/hash/vector_path.h"
#include "backend/torch/cuda_bridge.h"
#include "backend/torch/generator.h"
#include "backend/torch/guard.h"
#include "backend/torch/process_state.h"
#include "backend/torch/registration.h"
#include "ops/aten/fallback_counts.h"
#include "ops/aten/on_cpu.h"
#include "ops/device/races.h"
#include "ops/device/register.h"
#include "ops/graph/sampling.h"
#include "ops/hash/build.h"
#include "ops/hash/contents.h"
#include "ops/hash/relabel.h"
#include "ops/hash/updates.h"
#include "ops/memory/pinning.h"

namespace pinion {
namespace {

using at::Tensor;
using hash::Table;
using Optional = PythonCalls::Optional;
using Strings = PythonCalls::Strings;
using Tensors = PythonCalls::Tensors;

PythonCalls::Keys split(const Keys& keys) {
  return {keys.items, keys.text};
}

Strings device_names(const Runtime& runtime) {
  Strings names;
  for (const auto& device : runtime.devices()) {
    names.push_back(device->name());
  }
  return names;
}

void set_machine(PythonCalls& calls) {
  calls.vector_path = [] {
    return hash::best_vector_path() == hash::VectorPath::kAvx2 ? "AVX2" : "portable";
  };
  calls.driver_devices = [](const std::string& name) {
    const Driver driver = Driver::load(name);
    const Runtime* running = installed_runtime();  // whose driver must not be opened again
    return running != nullptr && running->driver() == driver ? device_names(*running)
                                                             : device_names(Runtime(driver, {}));
  };
}

void set_device(PythonCalls& calls) {
  calls.choose_device_name = choose_device_name;
  calls.register_backend = register_quietly;
  calls.in_forked_child = in_forked_child;
  calls.device_count = [] {
    const Runtime* runtime = installed_runtime();
    return runtime != nullptr ? runtime->device_count() : 0;
  };
  calls.device_name = [](int32_t index) { return runtime().device(index).name(); };
  calls.runs_on_cuda = runs_on_cuda;
  calls.cpu_addressable = [](int32_t index) { return runtime().device(index).cpu_addressable(); };
  calls.generator = [](int32_t index) -> at::Generator {
    runtime().device(index);  // checks the index
    return default_generator(resolve_device(static_cast<c10::DeviceIndex>(index)));
  };
  calls.fallback_counts = fallback_counts;
  calls.place_stream = [](int32_t index, int64_t id, const std::vector<int32_t>& cores) {
    runtime().device(index).stream(id).place(cores);
  };
  calls.start_race_check = [](race_check::Locate locate) -> std::function<Strings()> {
    return [check = std::make_shared<RaceCheck>(locate)] { return check->finish(); };
  };
  calls.cpu_alias = cpu_alias;
  calls.call_on_cpu = [](c10::Device device, const Tensors& tensors, const CpuFunction& function) {
    return call_on_cpu(device, tensors, function);
  };
  calls.extension_address = [](const std::string& name) {
    return reinterpret_cast<uintptr_t>(runtime().driver().api().get_extension(name.c_str()));
  };
  calls.stream_handle = [](int32_t index, int64_t id) {
    return reinterpret_cast<uintptr_t>(runtime().device(index).stream(id).handle());
  };
}

void set_pinning(PythonCalls& calls) {
  calls.pin_storage = pin_storage;
  calls.unpin_storage = unpin_storage;
  calls.hold_pinned = hold_pinned;
  calls.pins_with_cuda = [] { return pinned_space().driver().cuda_extension() != nullptr; };
  calls.is_pinned_storage = is_pinned_storage;
}

void set_keys(PythonCalls& calls) {
  calls.cast_exactly = [](const Tensor& numbers, at::ScalarType dtype) {
    const auto [values, exact] = hash::cast_exactly(numbers, dtype);
    return std::tuple(values, exact.defined() ? Optional(exact) : std::nullopt);
  };
  calls.take = [](const Tensor& items, const Optional& text, const Tensor& positions) {
    return split(Keys(items, text).take(positions));
  };
  calls.unique = [](const Tensor& items, const Optional& text) {
    const auto [distinct, rows] = hash::relabel({items, text});
    return std::tuple(distinct.items, distinct.text, rows);
  };
}

void set_tables(PythonCalls& calls) {
  calls.insert = [](const Tensors& parts, const Tensor& items, const Optional& text) {
    const auto [rows, table] = hash::insert(Table(parts), {items, text}, hash::Growth::kAllowed);
    return std::tuple(rows, table.parts());
  };
  calls.reserve = [](const Tensors& parts, int64_t size) {
    return hash::reserve(Table(parts), size).parts();
  };
  calls.compact = [](const Tensors& parts, int64_t capacity) {
    const auto [old_rows, table] = hash::compact(Table(parts), capacity);
    return std::tuple(old_rows, table.parts());
  };
  calls.rekeyed = [](const Tensors& parts, const Tensor& numbers, const Tensor& rows) {
    return hash::rekeyed(Table(parts), numbers, rows).parts();
  };
  calls.build_like = [](const Tensors& parts, const Tensor& items, const Optional& text,
                        int64_t capacity) {
    return hash::build_like(Table(parts), {items, text}, capacity).parts();
  };
  calls.counts = [](const Tensors& parts) {
    const hash::Header header = Table(parts).header();
    return std::tuple(header.size, header.rows);
  };
  calls.live_rows = [](const Tensors& parts) { return hash::live_rows(Table(parts)); };
  calls.keys_at = [](const Tensors& parts, const Tensor& rows) {
    return split(hash::keys_at(Table(parts), rows));
  };
  calls.validate = [](const Tensors& parts, const std::string& kind) {
    hash::validate(Table(parts), kind);
  };
}

}  // namespace

const PythonCalls& python_calls() {
  static const PythonCalls table = [] {
    PythonCalls calls{};
    set_machine(calls);
    set_device(calls);
    set_pinning(calls);
    set_keys(calls);
    set_tables(calls);
    calls.sample_edges = sample_edges;
    return calls;
  }();
  return table;
}

}  // namespace pinion
