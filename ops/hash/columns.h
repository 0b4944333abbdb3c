// Fits keys of mixed dtypes and units to one KeyType, without ever rounding one.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "backend/runtime/internal_api.h"
#include "ops/hash/key_types.h"
#include "ops/hash/table.h"

namespace pinion::hash {

enum class Origin : uint8_t {
  kTyped,
  kPythonFloat,  // is rounded to the dtype of a float table
  kHugeInteger,  // has more than 64 bits, and is held as the float that equals it
};

// The elements of a column that share a type. Both tensors have the column's shape.
struct Run {
  at::Tensor values;  // numbers, time ticks, or the end offsets of strings
  at::Tensor where;   // mask of the run's elements; undefined if it has all of them
  KeyType type;
  Origin origin;
};

// Keys as they were read from a user's container.
struct Column {
  std::string category{};  // empty if there are only nulls
  std::vector<int64_t> shape;
  std::vector<Run> runs{};  // nulls, and numbers that fit no dtype, are in no run
  at::Tensor null{};        // mask of the nulls; undefined if there are none
  std::optional<at::Tensor> text{};
  std::function<std::string(int64_t position)> describe{};
};

struct Query {
  Keys keys;
  at::Tensor valid;  // false where an element cannot match any key; undefined if all can
};

PINION_INTERNAL Column column_of(const Keys& keys, const std::string& kind);

// Each of these throws c10::TypeError for keys of another category than the table's.

PINION_INTERNAL Query encode_query(const Column& column, const TypedTable& table);
// The same for keys of this type that are kept elsewhere. `is_open` if they may still take any.
Query encode_query_as(const Column& column, const KeyType& type, bool is_open);

// Without a type, chooses the one that holds every key. Throws c10::ValueError if a key does not
// fit.
PINION_INTERNAL std::pair<Keys, KeyType> encode_keys(const Column& column,
                                                     const std::optional<KeyType>& type);

// The column in `type`, or in the wider one that it needs together with the `present` keys.
std::pair<Keys, KeyType> encode_beside(const Column& column, const KeyType& type, bool is_open,
                                       const std::function<Column()>& present);

// Replaces `table` by a copy of a wider type if the keys need that, and returns them in its type.
// Nulls become arbitrary keys, here and in encode_keys().
Keys widen_for(const Column& column, TypedTable& table);

}  // namespace pinion::hash
