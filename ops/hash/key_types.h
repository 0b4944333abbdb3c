// The type of a table's keys.
#pragma once

#include <pinion/keys.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "backend/keys/kinds.h"

namespace pinion::hash {

struct KeyType {
  std::string kind = kNumberKind;
  at::ScalarType dtype = at::kLong;  // int64 unless the keys are numbers

  [[nodiscard]] std::string category() const { return category_of(kind); }
  // For messages: the dtype of numbers, and otherwise the kind.
  [[nodiscard]] std::string name() const;
  bool operator==(const KeyType&) const = default;
};

// Throws c10::ValueError unless `kind` is a known kind, and every key of the vector is of it.
void check_kind(const Keys& keys, std::string_view kind);

}  // namespace pinion::hash
