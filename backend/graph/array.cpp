#include "backend/graph/array.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

namespace pinion::graph {

Memory::Memory(size_t capacity) : capacity_(capacity) {
  if (is_mapped()) {
    capacity_ = round_up_to_huge_pages(capacity);  // so that mremap() moves whole huge pages
  }
  data_ = is_mapped() ? map_pages(capacity_, Mapping::kUncommitted) : new std::byte[capacity_];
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
