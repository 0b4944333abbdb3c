// Makes new tables.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include <cstdint>

#include "ops/hash/table.h"

namespace pinion::hash {

// Throws c10::ValueError, which names the first duplicate.
void require_distinct(const Keys& keys);

// Builds a table on the keys' device, with a capacity of at least `capacity`. Key i gets row i.
// Throws c10::ValueError for a duplicate key.
Table build(const Keys& keys, int64_t capacity, uint64_t seed);

// Like build(), but on `like`'s device and pinned if it is, with `spare_text` bytes per spare row.
Table build_like(const Table& like, const Keys& keys, int64_t capacity,
                 int64_t spare_text = Table::kSpareTextBytes);

// A copy with these capacities in rows and text bytes. Neither may be less than the table's.
Table enlarged(const Table& table, int64_t capacity, int64_t text_capacity);

// A copy with one of `keys` for each of the live `rows`, which are in order. Each other row stays
// used, and has a zero or an empty string.
Table rekeyed(const Table& table, const Keys& keys, const at::Tensor& rows);

// Waits for the current stream's writes to the table, so that any other stream may read it.
void wait_for_writes(const Table& table);

}  // namespace pinion::hash
