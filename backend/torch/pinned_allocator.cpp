#include "backend/torch/pinned_allocator.h"

#include <ATen/core/CachingHostAllocator.h>

#include <algorithm>
#include <mutex>

#include "backend/torch/compat.h"
#include "backend/torch/guard.h"
#include "backend/torch/pool_adapter.h"
#include "backend/torch/process_state.h"
#include "backend/torch/race_check.h"

namespace pinion {
namespace {

void free_pinned_memory(void* address) {
  if (address != nullptr && race_check::active()) {
    race_check::freed(address);
  }
  if (!in_forked_child()) {
    installed_pinned_space()->pool().deallocate(address);
  }
}

class PinnedAllocator final : public at::HostAllocator {
 public:
  // Even 0 bytes get an address, or an empty pinned tensor would report that it is not pinned.
  c10::DataPtr allocate(size_t bytes) override {
    void* address = translating_out_of_memory([&] { return space_for_pinning().allocate(bytes); });
    return {address, address, free_pinned_memory, c10::DeviceType::CPU};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return free_pinned_memory; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  bool record_event(void* address, void* /*context*/, c10::Stream stream) override {
    return pinned_space().record_use(address, 1, to_stream(stream));
  }

  void empty_cache() override { pinned_space().trim(); }

  // PyTorch's "active" is what callers hold, and its "allocated" is what the pool holds.
  at::HostStats get_stats() override {
    const PoolStats pool = pinned_space().pool().stats();
    at::HostStats stats;
    stats.active_requests = to_stat(pool.active_blocks);
    stats.active_bytes = to_stat(pool.active_bytes);
    stats.allocations = to_stat(pool.segments);
    stats.allocated_bytes = to_stat(pool.reserved_bytes);
    stats.num_host_alloc = static_cast<int64_t>(pool.segments.added);
    stats.num_host_free = static_cast<int64_t>(pool.segments.removed);
    return stats;
  }

  void reset_accumulated_stats() override { pinned_space().pool().reset_totals(); }
  void reset_peak_stats() override { pinned_space().pool().reset_peaks(); }
};

PinnedAllocator* instance() {
  static auto* const allocator = new PinnedAllocator;  // storages point at it until exit
  return allocator;
}

}  // namespace

PinnedStats pinned_stats() {
  PinnedSpace* space = installed_pinned_space();
  if (space == nullptr) {
    return {};
  }
  const PoolStats pool = space->pool().stats();
  return {.requested_bytes = pool.requested_bytes.current,
          .reserved_bytes = pool.reserved_bytes.current,
          .locked_bytes = in_forked_child() ? 0 : space->locked_bytes(),
          .peak_requested_bytes = pool.requested_bytes.peak,
          .peak_reserved_bytes = pool.reserved_bytes.peak};
}

bool is_pinned_address(const void* address) {
  PinnedSpace* space = installed_pinned_space();
  return space != nullptr && !in_forked_child() && space->contains(address);
}

void trim_pinned() {
  if (installed_pinned_space() != nullptr && !in_forked_child()) {
    pinned_space().trim();
  }
}

PinnedSpace& space_for_pinning() {
  PinnedSpace& space = pinned_space();
  if (Runtime* runtime = installed_runtime(); runtime != nullptr && runtime->cuda_extension()) {
    static std::once_flag once;
    std::call_once(once, [&] {
      const auto is_unused = [](const auto& device) { return device->streams().empty(); };
      if (std::ranges::all_of(runtime->devices(), is_unused)) {
        current_stream(resolve_device());
      }
    });
  }
  return space;
}

c10::Allocator* pinned_allocator() {
  return instance();
}

void install_pinned_allocator() {
  at::setHostAllocator(kDeviceType, instance());
}

}  // namespace pinion
