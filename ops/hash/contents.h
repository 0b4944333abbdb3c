// Reads what a table holds. No thread may change it meanwhile.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include "backend/runtime/internal_api.h"
#include "ops/hash/table.h"

namespace pinion::hash {

// The rows that are not erased, in order, on the CPU.
at::Tensor live_rows(const Table& table);

// A copy of those rows' keys. Numbers are on the table's device, and strings on the CPU.
PINION_INTERNAL Keys keys_at(const Table& table, const at::Tensor& rows);

// Throws c10::ValueError unless every key is of the table's kind.
void check_kind(const TypedTable& typed);

// Like check_kind(), and also throws unless the table is one that Pinion could have made.
PINION_INTERNAL void validate(const TypedTable& typed);

}  // namespace pinion::hash
