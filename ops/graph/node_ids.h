// The keys of one type of nodes, which a table numbers from 0.
#pragma once

#include <pinion/keys.h>

#include <cstdint>
#include <span>
#include <string>

#include "backend/graph/array.h"
#include "backend/runtime/internal_api.h"
#include "ops/hash/columns.h"
#include "ops/hash/table.h"

namespace pinion::graph {

// Returns the column's length. Throws c10::ValueError unless it is a vector without nulls or NaN.
PINION_INTERNAL int64_t check_column(const hash::Column& column, const std::string& name);

// Like check_column(), and also throws c10::TypeError for a bool mask.
int64_t check_ids(const hash::Column& ids, const std::string& name);

hash::TypedTable no_nodes();

// Replaces `nodes` by a copy of a wider type if the ids need that. Call it before number().
void widen_for_ids(const hash::Column& ids, hash::TypedTable& nodes);
// Throws c10::ValueError or c10::TypeError if the ids do not fit the type of `nodes`.
Keys fitted_ids(const hash::Column& ids, const hash::TypedTable& nodes);
// Returns each key's node number, adding the keys that are new.
Array<uint32_t> number(const Keys& keys, hash::Table& nodes);

struct FoundSeeds {
  Keys keys;  // in the type of the nodes, if there are any
  std::string kind;
  at::Tensor nodes;  // node numbers; -1 for a key that is not in the graph
};
FoundSeeds find_seeds(const hash::Column& seeds, const hash::TypedTable& nodes);

// The seeds, and then the keys of `others`.
Keys keys_after(const Keys& seeds, std::span<const uint32_t> others, const hash::Table& nodes);

// Copies the numbers to int64, on PyTorch's threads.
void widen_numbers(std::span<const uint32_t> numbers, int64_t* out);

}  // namespace pinion::graph
