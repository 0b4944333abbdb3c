#include "backend/torch/device_allocator.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "backend/torch/compat.h"
#include "backend/torch/cuda_bridge.h"
#include "backend/torch/guard.h"
#include "backend/torch/memory_history.h"
#include "backend/torch/pool_adapter.h"
#include "backend/torch/process_state.h"
#include "backend/torch/profiling.h"
#include "backend/torch/race_check.h"

namespace pinion {
namespace {

void free_device_memory(void* address) {
  try_free_device_memory(address);
}

// 0 unless a profile records memory.
int64_t profiled_size(Pool& pool, const void* address) {
  const auto block = c10::memoryProfilingEnabled() ? pool.block_at(address) : std::nullopt;
  return block ? static_cast<int64_t>(block->size) : 0;
}

Device& device_at(c10::DeviceIndex index) {
  return runtime().device(resolve_device(index).index());
}

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override { return allocate_on(resolve_device(), bytes); }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return free_device_memory; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    current_stream(resolve_device()).copy_now(PINION_COPY_ON_DEVICE, to, from, bytes);
  }

  bool initialized() override { return true; }

  void emptyCache(c10::MempoolId_t /*pool*/) override {
    runtime().driver().deferred_frees().retry();
    for (const auto& device : runtime().devices()) {
      device->pool().trim();
    }
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    record_use(data, to_stream(stream));
    if (race_check::active()) {
      race_check::stream_recorded(data, &to_stream(stream));
    }
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const auto by_size = device_at(index).pool().stats_by_size();  // in PyTorch's order
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (size_t i = 0; i < by_size.size(); ++i) {
      stats.allocation[i] = to_stat(by_size[i].allocations);
      stats.active[i] = to_stat(by_size[i].active_blocks);
      stats.segment[i] = to_stat(by_size[i].segments);
      stats.requested_bytes[i] = to_stat(by_size[i].requested_bytes);
      stats.allocated_bytes[i] = to_stat(by_size[i].allocated_bytes);
      stats.active_bytes[i] = to_stat(by_size[i].active_bytes);
      stats.reserved_bytes[i] = to_stat(by_size[i].reserved_bytes);
    }
    const PoolStats& pool = by_size[0];
    stats.num_alloc_retries = static_cast<int64_t>(pool.retries);
    stats.num_ooms = static_cast<int64_t>(pool.failures);
    stats.num_device_alloc = static_cast<int64_t>(pool.segments.added);
    stats.num_device_free = static_cast<int64_t>(pool.segments.removed);
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex index) override {
    device_at(index).pool().reset_totals();
  }

  void resetPeakStats(c10::DeviceIndex index) override { device_at(index).pool().reset_peaks(); }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    Device& device = device_at(index);
    const size_t total = device.usable_bytes();
    return {total - std::min(total, device.pool().stats().reserved_bytes.current), total};
  }
};

}  // namespace

c10::DataPtr allocate_on(c10::Device device, size_t bytes) {
  const Stream& stream = current_stream(device);
  void* address = nullptr;
  if (bytes > 0) {
    Pool& pool = runtime().device(device.index()).pool();
    const auto record = c10::make_scope_exit([&] {
      if (memory_history::recording.load(std::memory_order_relaxed)) {
        memory_history::allocated(device.index(), address, bytes);
      }
    });
    address = translating_out_of_memory([&] { return pool.allocate(bytes, &stream); });
    if (const int64_t size = profiled_size(pool, address); size > 0) {
      report_memory(device, address, size);
    }
  }
  c10::DataPtr data(address, address, free_device_memory, device);
  if (race_check::active()) {
    race_check::allocated(data, bytes);
  }
  return data;
}

bool is_device_memory(const c10::DataPtr& data) {
  return data.get_deleter() == free_device_memory;
}

bool record_use(const c10::DataPtr& data, const Stream& stream) {
  return record_adopted_use(data, stream) ||
         device_at(data.device().index()).pool().record_use(data.get(), &stream);
}

bool try_free_device_memory(void* address) noexcept {
  if (address != nullptr && race_check::active()) {
    race_check::freed(address);
  }
  const auto& devices = installed_runtime()->devices();
  for (size_t index = 0; index < devices.size(); ++index) {
    Pool& pool = devices[index]->pool();
    const int64_t profiled = profiled_size(pool, address);
    if (memory_history::recording.load(std::memory_order_relaxed) && !in_forked_child()) {
      memory_history::freeing(static_cast<c10::DeviceIndex>(index), address);
    }
    // A forked child must not reach the driver, so it leaves its copy of the memory alone.
    if (in_forked_child() ? pool.owns(address) : pool.deallocate(address)) {
      if (profiled > 0) {
        report_memory({kDeviceType, static_cast<c10::DeviceIndex>(index)}, address, -profiled);
      }
      return true;
    }
  }
  return false;
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr data = allocate_on(storage.device(), bytes);
  if (const size_t kept = std::min(bytes, storage.nbytes());
      kept > 0 && storage.data() != nullptr) {
    current_stream(storage.device())
        .copy_now(PINION_COPY_ON_DEVICE, data.get(), storage.data(), kept);
    if (race_check::active()) {
      race_check::Call call("a resize");
      call.access(storage.data_ptr(), &current_stream(storage.device()), false,
                  races::Region(storage.data(), kept));
      call.access(data, &current_stream(storage.device()), true, races::Region(data.get(), kept));
    }
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

void set_memory_limit(c10::DeviceIndex device, size_t bytes) {
  translating_out_of_memory([&] { device_at(device).pool().set_limit(bytes); });
}

void install_device_allocator() {
  c10::SetAllocator(kDeviceType, new DeviceAllocator);
}

}  // namespace pinion
