// Moves rows between the messages, which are grouped by rank, and tensors that are grouped by
// feature.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace pinion::shards {

// One end of an exchange of rows: what this rank serves, or what it has asked for.
struct Side {
  // What one feature has for one rank. The rows are in bytes, and the counts in elements.
  struct Block {
    int64_t rows_start;
    int64_t rows_size;
    int64_t counts_start;
    int64_t counts_size;
  };

  // Blocks must be added in the order in which they lie in `rows` and `counts`.
  void add(size_t feature, size_t rank, int64_t results, int64_t row_bytes, bool has_rows,
           bool has_counts);
  [[nodiscard]] const Block& at(size_t feature, size_t rank) const {
    return blocks[(feature * ranks) + rank];
  }

  size_t ranks;
  std::vector<Block> blocks;
  at::Tensor messages;          // bytes, on the CPU or on the device from which the backend sends
  std::vector<size_t> order{};  // of the blocks
  int64_t rows_size = 0;
  int64_t counts_size = 0;
};

// Rows are contiguous, and on the device of the messages. Counts are on the CPU, and may be empty
// for gradients. The blocks of the rank `own` are not in the messages.

void pack(const Side& side, size_t own, const at::Tensor& rows, const std::vector<int32_t>& counts);
// `sent` has the own blocks, as the side `from` lays them out.
void unpack_rows(const Side& side, size_t own, const Side& from, const at::Tensor& sent,
                 const at::Tensor& rows);
std::vector<int32_t> unpack_counts(const Side& side, size_t own, const Side& from,
                                   const std::vector<int32_t>& sent);

}  // namespace pinion::shards
