#include "ops/hash/launch.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "backend/hash/cpu_kernels.h"
#include "backend/runtime/hash_tables.h"
#include "backend/torch/compat.h"
#include "backend/torch/cuda_bridge.h"
#include "backend/torch/device_allocator.h"
#include "backend/torch/guard.h"
#include "backend/torch/process_state.h"
#include "backend/torch/threads.h"

namespace pinion::hash {
namespace {

// The driver and the current stream of a `pinion` or `cuda` device.
class Site {
 public:
  explicit Site(at::Device device)
      : runtime(device.is_cuda() ? cuda_runtime() : pinion::runtime()),
        stream(device.is_cuda() ? cuda_stream(current_cuda_stream(device.index()))
                                : current_stream(device)),
        device_(device) {}

  // The address at which a kernel finds the tensor. A map replaces its table as it grows, and then
  // no caller could tell the allocator who still reads it, so this does.
  const void* use(const at::Tensor& tensor) {
    if (!tensor.defined() || tensor.numel() == 0) {
      return nullptr;
    }
    const c10::DataPtr& data = tensor.storage().data_ptr();
    if (tensor.is_cpu()) {
      return use_pinned(tensor);
    }
    if (tensor.is_cuda()) {
      c10::impl::getDeviceGuardImpl(at::kCUDA)->recordDataPtrOnStream(data, torch_stream());
    } else if (is_opaque(device_)) {
      record_use(data, stream);
    }
    return tensor.const_data_ptr();
  }

  // Call after the launch.
  void finish() const {
    if (must_wait_) {
      stream.synchronize();
    }
  }

  Runtime& runtime;
  const Stream& stream;

 private:
  [[nodiscard]] c10::Stream torch_stream() const { return current_cuda_stream(device_.index()); }

  const void* use_pinned(const at::Tensor& tensor) {
    const c10::DataPtr& data = tensor.storage().data_ptr();
    const size_t bytes = tensor.storage().nbytes();
    const void* mapped = nullptr;
    const auto map_pinned = runtime.cuda_extension()->map_pinned;
    TORCH_CHECK(map_pinned != nullptr &&
                    stream.driver().handled(map_pinned(stream.device(), data.get(), bytes, &mapped),
                                            "map_pinned"),
                "the table is on cpu and the query on ", device_,
                ", which can read it only in pinned memory. Use torch_pinion.pin_(), or move one "
                "with .to()");
    PinnedSpace* space = installed_pinned_space();
    const bool ours = space != nullptr && space->driver() == stream.driver() &&
                      space->record_use(data.get(), bytes, stream);
    if (!ours && device_.is_cuda()) {
      at::getHostAllocator(at::kCUDA)->record_event(data.get(), data.get_context(), torch_stream());
    }
    must_wait_ |= !ours && !device_.is_cuda();  // its owner cannot be told of our streams
    return static_cast<const std::byte*>(mapped) + (tensor.storage_offset() * tensor.itemsize());
  }

  at::Device device_;
  bool must_wait_ = false;
};

// address_of(tensor) is where the kernel finds it.
template <class AddressOf>
void add_addresses(PinionHashLookup& lookup, const Table& table, const at::Tensor& values,
                   const AddressOf& address_of) {
  lookup.struct_size = sizeof(lookup);
  lookup.table = address_of(table.lines());
  lookup.bucket_count = table.bucket_count();
  if (table.device().is_cpu()) {  // see cpu_insert()
    lookup.row_count = std::min(lookup.row_count, table.header().rows);
  }
  lookup.values = values.defined() ? address_of(values) : nullptr;
  if (const Keys& keys = table.keys(); keys.text) {
    lookup.key_text = {.ends = static_cast<const int64_t*>(address_of(keys.items)),
                       .bytes = static_cast<const uint8_t*>(address_of(*keys.text)),
                       .byte_count = static_cast<uint64_t>(keys.text->numel())};
  }
}

// Runs on_cpu(request) or on_device(runtime, stream, request), which writes the table.
template <class Request, class OnCpu, class OnDevice>
auto launch_writing(const Table& table, Request request, const OnCpu& on_cpu, OnDevice on_device) {
  request.struct_size = sizeof(request);
  request.table = table.lines().mutable_data_ptr();
  request.bucket_count = table.bucket_count();
  if (table.device().is_cpu()) {
    return on_cpu(request);
  }
  Site site(table.device());
  site.use(table.lines());
  return on_device(site.runtime, site.stream, request);
}

template <class OnCpu, class OnDevice>
void launch_update(const Table& table, const at::Tensor& words, const at::Tensor& rows,
                   int64_t row_end, const OnCpu& on_cpu, OnDevice on_device) {
  const at::Tensor own_words = words.to(table.device());
  const at::Tensor own_rows = rows.defined() ? rows.to(table.device()) : rows;
  PinionHashUpdate update{};
  update.keys = static_cast<const uint64_t*>(own_words.const_data_ptr());
  update.rows = own_rows.defined() ? own_rows.const_data_ptr<int64_t>() : nullptr;
  update.count = words.numel();
  update.row_end = row_end;
  launch_writing(table, update, on_cpu, on_device);
}

}  // namespace

bool is_gpu(at::Device device) {
  return device.is_cuda() ||
         (device.type() == kDeviceType && runtime().cuda_extension() != nullptr);
}

at::Device working_device(at::Device device) {
  return device.is_cuda() || (device.type() == kDeviceType && runs_on_cuda()) ? device : at::kCPU;
}

int64_t launch_build(const Table& table, const at::Tensor& words, uint64_t seed) {
  const at::Tensor own_words = words.to(table.device());
  PinionHashBuild build{};
  build.seed = seed;
  build.keys = static_cast<const uint64_t*>(own_words.const_data_ptr());
  build.count = words.numel();
  return launch_writing(
      table, build, [](const auto& request) { return cpu_build(request, torch_threads()); },
      build_table);
}

void launch_lookup(const Table& table, const at::Tensor& values, at::Device device,
                   PinionHashLookup lookup) {
  if (device.is_cpu()) {
    add_addresses(lookup, table, values,
                  [](const at::Tensor& tensor) { return tensor.const_data_ptr(); });
    cpu_lookup(lookup, torch_threads());
    return;
  }
  Site site(device);
  add_addresses(lookup, table, values, [&](const at::Tensor& tensor) { return site.use(tensor); });
  look_up(site.runtime, site.stream, lookup);
  site.finish();
}

void launch_append(const Table& table, const at::Tensor& words, const at::Tensor& rows,
                   int64_t row_end) {
  launch_update(
      table, words, rows, row_end, [](const auto& update) { cpu_append(update, torch_threads()); },
      append_keys);
}

void launch_erase(const Table& table, const at::Tensor& words, const at::Tensor& rows) {
  launch_update(
      table, words, rows, 0, [](const auto& update) { cpu_erase(update, torch_threads()); },
      erase_keys);
}

void launch_rehash(const Table& table, const Table& from) {
  PinionHashRehash rehash{};
  rehash.from = from.device().is_cpu() ? from.lines().const_data_ptr()
                                       : Site(from.device()).use(from.lines());
  rehash.from_bucket_count = from.bucket_count();
  launch_writing(
      table, rehash, [](const auto& request) { cpu_rehash(request, torch_threads()); },
      rehash_table);
}

}  // namespace pinion::hash
