// Copies rows between matrices of bytes on one device, without waiting for it.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <vector>

#include "backend/runtime/transfers.h"

namespace pinion::cache {

// Host memory from which a copy to the device is asynchronous.
at::Tensor staging_memory(at::IntArrayRef size, at::Device device);

// First list all the row numbers, then send them in one upload, and then move rows.
class RowMover {
 public:
  struct List {
    int64_t start;
    int64_t count;
  };

  explicit RowMover(at::Device device) : device_(device) {}

  // A negative number becomes 0.
  List list(std::span<const int64_t> rows);
  // Returns the bytes that it has uploaded.
  int64_t send();

  [[nodiscard]] at::Tensor gather(const at::Tensor& from, List rows) const;
  void scatter(const at::Tensor& to, List rows, const at::Tensor& packed) const;

 private:
  void move(RowMove direction, const at::Tensor& table, List rows, const at::Tensor& packed) const;

  at::Device device_;
  std::vector<int64_t> numbers_;
  at::Tensor sent_;  // `numbers_` on the device; undefined if the driver cannot gather or scatter
};

}  // namespace pinion::cache
