// Changes a table's keys, in place or by replacing the table. One thread at a time may do so, and
// lookups may run concurrently. A call that throws has changed nothing.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include <cstdint>
#include <optional>

#include "ops/hash/table.h"

namespace pinion::hash {

enum class Growth : uint8_t { kAllowed, kRefused };

// The capacity to grow to. Doubling keeps the cost of growth to a constant for each key.
int64_t grown(int64_t capacity, int64_t needed, int64_t limit);

// Adds the keys that are new, which must fit the table's dtype exactly. Returns every key's row.
at::Tensor insert(Table& table, const Keys& keys, Growth growth);

// Returns a mask of the keys that were present.
at::Tensor erase(const Table& table, const Keys& keys, const std::optional<at::Tensor>& valid);

// Reserves capacity for `size` live keys in total.
void reserve(Table& table, int64_t size);

// Drops erased keys' rows, keeping a capacity of at least `capacity`. Returns each key's old row.
at::Tensor compact(Table& table, int64_t capacity);

}  // namespace pinion::hash
