#include "ops/memory/recycled.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>

#include "allocator/pages.h"
#include "backend/runtime/table_locks.h"
#include "backend/torch/compat.h"
#include "backend/torch/pool_adapter.h"

namespace pinion {
namespace {

constexpr size_t kLeastRecycled = size_t{64} << 10U;
constexpr size_t kMostKept = size_t{256} << 20U;

struct PageSource final : MemorySource {
  void* allocate(size_t bytes) override { return try_map_pages(bytes); }
  void deallocate(void* address, size_t bytes) override { munmap(address, bytes); }
  std::shared_ptr<Fence> fence(StreamId /*stream*/) override { return nullptr; }
};

struct Recycler {
  void trim_if_due() {
    const PoolStats stats = pool.stats();
    if (users == 0 || stats.reserved_bytes.current - stats.allocated_bytes.current > kMostKept) {
      pool.trim();
    }
  }

  PageSource source;
  Pool pool{"The CPU", source};
  int64_t users = 0;
};

// fork_safe_mutex() guards it, so a forked child finds the pool unlocked. It is never destroyed, as
// tensors may outlive static destructors.
Recycler& recycler = *new Recycler;

void recycle(void* address) {
  const std::scoped_lock lock(fork_safe_mutex());
  recycler.pool.deallocate(address);
  recycler.trim_if_due();
}

}  // namespace

at::Tensor recycled_empty(at::IntArrayRef size, const at::TensorOptions& options) {
  const size_t bytes = at::detail::computeStorageNbytesContiguous(size, options.dtype().itemsize());
  if (!options.device().is_cpu() || bytes < kLeastRecycled) {
    return at::empty(size, options);
  }
  void* data = translating_out_of_memory([&] {
    const std::scoped_lock lock(fork_safe_mutex());
    return recycler.pool.allocate(bytes);
  });
  return at::empty({0}, options)
      .set_(compat::make_storage(bytes, {data, data, recycle, at::kCPU},
                                 c10::GetDefaultCPUAllocator(), true),
            0, size);
}

std::shared_ptr<void> keep_recycling() {
  const auto count = [](int64_t change) {
    const std::scoped_lock lock(fork_safe_mutex());
    recycler.users += change;
    recycler.trim_if_due();
  };
  count(1);
  return {nullptr, [count](void*) { count(-1); }};
}

}  // namespace pinion
