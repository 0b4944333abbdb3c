// Memory straight from the kernel, on huge pages where the size and the system allow. Random reads
// then miss the TLB less, and first writes take a five-hundredth of the page faults.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <vector>

namespace pinion {

inline constexpr size_t kHugePage = size_t{2} << 20U;

constexpr size_t round_up_to_huge_pages(size_t bytes) {
  return (bytes + kHugePage - 1) / kHugePage * kHugePage;
}

inline size_t bytes_to_next_huge_page(const void* address) {
  return -reinterpret_cast<uintptr_t>(address) % kHugePage;
}

inline size_t physical_memory() {
  return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
}

enum class Mapping : uint8_t {
  kCommitted,      // the system may refuse more memory than it has
  kUncommitted,    // for spare capacity that may never be touched
  kAddressesOnly,  // the caller makes parts usable with mprotect()
};

// Returns null if the system refuses. Free the result with munmap().
inline std::byte* try_map_pages(size_t bytes, Mapping kind = Mapping::kCommitted) {
  if (bytes > SIZE_MAX / 2) {
    return nullptr;
  }
  // Huge pages need an aligned range, so map more and then cut off both ends.
  const size_t page = sysconf(_SC_PAGESIZE);
  const size_t size = (bytes + page - 1) / page * page;
  const size_t slack = size >= kHugePage ? kHugePage : 0;
  void* start = mmap(
      nullptr, size + slack, kind == Mapping::kAddressesOnly ? PROT_NONE : PROT_READ | PROT_WRITE,
      MAP_PRIVATE | MAP_ANONYMOUS | (kind == Mapping::kUncommitted ? MAP_NORESERVE : 0), -1, 0);
  if (start == MAP_FAILED) {
    return nullptr;
  }
  auto* address = static_cast<std::byte*>(start);
  if (slack > 0) {
    const size_t head = bytes_to_next_huge_page(start);
    if (head > 0) {
      munmap(start, head);
    }
    address += head;
    munmap(address + size, slack - head);
    madvise(address, size, MADV_HUGEPAGE);
  }
  return address;
}

// The same, but throws std::bad_alloc.
inline std::byte* map_pages(size_t bytes, Mapping kind = Mapping::kCommitted) {
  std::byte* address = try_map_pages(bytes, kind);
  return address != nullptr ? address : throw std::bad_alloc();
}

// Uses mmap() for large blocks, so that they go back to the system when they are freed.
template <class T>
struct PageAllocator {
  using value_type = T;
  static constexpr size_t kLeastMapped = (size_t{256} << 10U) / sizeof(T);

  T* allocate(size_t count) {
    return count < kLeastMapped ? std::allocator<T>().allocate(count)
                                : reinterpret_cast<T*>(map_pages(count * sizeof(T)));
  }

  void deallocate(T* block, size_t count) {
    if (count < kLeastMapped) {
      std::allocator<T>().deallocate(block, count);
    } else {
      munmap(static_cast<void*>(block), count * sizeof(T));
    }
  }

  bool operator==(const PageAllocator&) const = default;
};

template <class T>
using HugeVector = std::vector<T, PageAllocator<T>>;

}  // namespace pinion
