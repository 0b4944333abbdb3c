#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>

namespace pinion {

// Maps integer keys to rows, numbered in the order given. Copies of a HashMap share its memory, as
// copies of a tensor do. Queries have any shape, and may lie on the CPU wherever the map is.
class HashMap {
 public:
  // Builds on the keys' device. Throws c10::ValueError for a repeated key.
  explicit HashMap(const at::Tensor& keys);

  // int64 rows, -1 for a miss.
  [[nodiscard]] at::Tensor find(const at::Tensor& query) const;
  [[nodiscard]] at::Tensor contains(const at::Tensor& query) const;
  // A copy, in row order.
  [[nodiscard]] at::Tensor keys() const;

  [[nodiscard]] int64_t size() const { return keys_.numel(); }
  [[nodiscard]] size_t nbytes() const { return table_.nbytes() + keys_.nbytes(); }
  [[nodiscard]] at::Device device() const { return table_.device(); }

  // None of these rebuilds the table.
  [[nodiscard]] HashMap clone() const;
  [[nodiscard]] HashMap to(at::Device device, bool non_blocking = false) const;
  [[nodiscard]] HashMap pin_memory() const;
  [[nodiscard]] bool is_pinned() const;

 private:
  friend class HashTensor;

  HashMap(at::Tensor table, at::Tensor keys);

  at::Tensor table_;
  at::Tensor keys_;
};

}  // namespace pinion
