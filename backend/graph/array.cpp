#include "backend/graph/array.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <new>

namespace pinion::graph {
namespace {

// Both ends are on the boundary of a huge page, so that a later move keeps those pages whole.
std::byte* map_aligned(size_t bytes) {
  void* start = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    throw std::bad_alloc();
  }
  const size_t head = -reinterpret_cast<uintptr_t>(start) % kHugePage;
  std::byte* data = static_cast<std::byte*>(start) + head;
  if (head > 0) {
    munmap(start, head);
  }
  munmap(data + bytes, kHugePage - head);
  madvise(data, bytes, MADV_HUGEPAGE);
  return data;
}

}  // namespace

Memory::Memory(size_t capacity) : capacity_(capacity) {
  if (is_mapped()) {
    capacity_ = (capacity + kHugePage - 1) / kHugePage * kHugePage;
  }
  data_ = is_mapped() ? map_aligned(capacity_) : new std::byte[capacity_];
}

void Memory::swap(Memory& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  std::swap(capacity_, other.capacity_);
  std::swap(lender_, other.lender_);
}

void Memory::resize(size_t size) {
  if (size > capacity_ || lender_ != nullptr) {
    Memory larger(std::max(size, 2 * capacity_));
    if (!is_mapped()) {
      std::copy_n(data_, std::min(size, size_), larger.data_);
    } else if (mremap(data_, capacity_, larger.capacity_, MREMAP_MAYMOVE | MREMAP_FIXED,
                      larger.data_) == MAP_FAILED) {
      throw std::bad_alloc();
    } else {
      data_ = nullptr;
      capacity_ = 0;
    }
    swap(larger);
  }
  size_ = size;
}

void Memory::borrow(std::span<std::byte> bytes, std::shared_ptr<void> lender) {
  Memory borrowed;
  borrowed.data_ = bytes.data();
  borrowed.size_ = bytes.size();
  borrowed.lender_ = std::move(lender);
  swap(borrowed);
}

}  // namespace pinion::graph
