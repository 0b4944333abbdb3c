#include "ops/memory/recycled.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <bit>
#include <list>

#include "backend/runtime/table_locks.h"
#include "backend/torch/compat.h"
#include "ops/memory/huge_pages.h"

namespace pinion {
namespace {

constexpr size_t kLeastRecycled = size_t{64} << 10U;
constexpr size_t kMostKept = size_t{256} << 20U;
// A block is released if it has not been reused after this many frees.
constexpr uint64_t kLongestIdle = 1024;

struct Block {
  at::Tensor bytes;
  uint64_t freed_at = 0;
};

// Blocks move between lists, so that freeing one allocates nothing.
using Blocks = std::list<Block>;

struct Recycler {
  Blocks free;  // the most recently freed first
  size_t bytes = 0;
  uint64_t frees = 0;
  int64_t users = 0;

  void trim_into(Blocks& dropped) {
    while (!free.empty() &&
           (users == 0 || bytes > kMostKept || frees - free.back().freed_at > kLongestIdle)) {
      bytes -= free.back().bytes.nbytes();
      dropped.splice(dropped.end(), free, std::prev(free.end()));
    }
  }
};

// fork_safe_mutex() guards it. It is never destroyed, as tensors may outlive static destructors.
Recycler& recycler = *new Recycler;

void recycle(void* context) {
  const std::unique_ptr<Blocks> own(static_cast<Blocks*>(context));
  const std::scoped_lock lock(fork_safe_mutex());
  if (own->front().bytes.nbytes() <= kMostKept) {
    own->front().freed_at = ++recycler.frees;
    recycler.bytes += own->front().bytes.nbytes();
    recycler.free.splice(recycler.free.begin(), *own);
    recycler.trim_into(*own);
  }
}

std::unique_ptr<Blocks> take_block(size_t bytes) {
  auto own = std::make_unique<Blocks>();
  {
    const std::scoped_lock lock(fork_safe_mutex());
    const auto found = std::ranges::find_if(recycler.free, [&](const Block& block) {
      return block.bytes.nbytes() >= bytes && block.bytes.nbytes() <= bytes + (bytes / 2);
    });
    if (found != recycler.free.end()) {
      recycler.bytes -= found->bytes.nbytes();
      own->splice(own->end(), recycler.free, found);
      return own;
    }
  }
  // A gradient's size varies a little from step to step.
  const auto padded = static_cast<int64_t>(bytes + (bytes / 8));
  try {
    own->push_back({.bytes = empty_on_huge_pages({padded}, at::kByte)});
  } catch (const c10::Error& error) {  // the CPU's allocator throws no special class
    TORCH_CHECK_WITH(OutOfMemoryError, false, error.what_without_backtrace());
  }
  return own;
}

}  // namespace

at::Tensor recycled_empty(at::IntArrayRef size, const at::TensorOptions& options) {
  const size_t bytes = at::detail::computeStorageNbytesContiguous(size, options.dtype().itemsize());
  if (!options.device().is_cpu() || bytes < kLeastRecycled) {
    return at::empty(size, options);
  }
  std::unique_ptr<Blocks> block = take_block(bytes);
  void* data = block->front().bytes.mutable_data_ptr();
  return at::empty({0}, options)
      .set_(compat::make_storage(bytes, {data, block.release(), recycle, at::kCPU},
                                 c10::GetDefaultCPUAllocator(), true),
            0, size);
}

std::shared_ptr<void> keep_recycling() {
  const auto count = [](int64_t change) {
    Blocks dropped;
    const std::scoped_lock lock(fork_safe_mutex());
    recycler.users += change;
    recycler.trim_into(dropped);
  };
  count(1);
  return {nullptr, [count](void*) { count(-1); }};
}

}  // namespace pinion
