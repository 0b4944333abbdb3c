// Makes new tables.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include <cstdint>

#include "ops/hash/table.h"

namespace pinion::hash {

// Key i gets row i, on the keys' device, with room for at least `capacity` keys. Throws
// c10::ValueError for a duplicate key.
Table build(const Keys& keys, int64_t capacity, uint64_t seed);

// The same, with memory like that of `like`, and `spare_text` bytes for each spare row.
Table build_like(const Table& like, const Keys& keys, int64_t capacity,
                 int64_t spare_text = Table::kSpareTextBytes);

// A copy with room for `capacity` rows and `text_capacity` bytes, neither less than it has.
Table enlarged(const Table& table, int64_t capacity, int64_t text_capacity);

// A copy whose keys are `numbers`, of which there is one for each of the live `rows`.
Table rekeyed(const Table& table, const at::Tensor& numbers, const at::Tensor& rows);

// Makes a table that was changed on this thread's stream ready for every other stream.
void wait_for_writes(const Table& table);

}  // namespace pinion::hash
