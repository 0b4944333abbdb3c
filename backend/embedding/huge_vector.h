#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>
#include <new>
#include <vector>

namespace pinion::embedding {

// Large blocks are on huge pages, for random reads, and go back to the system when they are freed.
template <class T>
struct HugeAllocator {
  using value_type = T;
  static constexpr size_t kLeastMapped = (size_t{256} << 10U) / sizeof(T);

  T* allocate(size_t count) {
    if (count < kLeastMapped) {
      return std::allocator<T>().allocate(count);
    }
    const size_t bytes = count * sizeof(T);
    void* block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (block == MAP_FAILED) {
      throw std::bad_alloc();
    }
    madvise(block, bytes, MADV_HUGEPAGE);
    return static_cast<T*>(block);
  }

  void deallocate(T* block, size_t count) {
    if (count < kLeastMapped) {
      std::allocator<T>().deallocate(block, count);
    } else {
      munmap(block, count * sizeof(T));
    }
  }

  bool operator==(const HugeAllocator&) const = default;
};

template <class T>
using HugeVector = std::vector<T, HugeAllocator<T>>;

}  // namespace pinion::embedding
