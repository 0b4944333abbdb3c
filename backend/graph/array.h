// Growing arrays for random reads. Large ones are on huge pages, and grow without a copy.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include "allocator/pages.h"

namespace pinion::graph {

class Memory {
 public:
  Memory() = default;
  Memory(Memory&& other) noexcept { swap(other); }
  Memory& operator=(Memory&& other) noexcept {
    swap(other);
    return *this;
  }
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory() {
    if (is_mapped()) {
      munmap(data_, capacity_);
    } else if (lender_ == nullptr) {
      delete[] data_;
    }
  }

  [[nodiscard]] std::span<std::byte> bytes() const { return {data_, size_}; }

  // Keeps the contents, and leaves the rest uninitialised. Borrowed bytes are copied first.
  void resize(size_t size);

  // Refers to bytes that other processes may be reading. `lender` keeps them alive.
  void borrow(std::span<std::byte> bytes, std::shared_ptr<void> lender);

 private:
  explicit Memory(size_t capacity);
  void swap(Memory& other) noexcept;
  [[nodiscard]] bool is_mapped() const { return capacity_ >= kHugePage / 2; }

  std::byte* data_ = nullptr;
  size_t size_ = 0;
  size_t capacity_ = 0;
  std::shared_ptr<void> lender_;
};

template <class T>
class Array {
 public:
  Array() = default;
  explicit Array(size_t size) { resize(size); }

  void resize(size_t size) { memory_.resize(size * sizeof(T)); }
  void push_back(T value) {
    resize(size() + 1);
    end()[-1] = value;
  }

  [[nodiscard]] size_t size() const { return memory_.bytes().size() / sizeof(T); }
  [[nodiscard]] T* begin() const { return reinterpret_cast<T*>(memory_.bytes().data()); }
  [[nodiscard]] T* end() const { return begin() + size(); }
  T& operator[](size_t index) const { return begin()[index]; }
  Memory& memory() { return memory_; }

 private:
  Memory memory_;
};

}  // namespace pinion::graph
