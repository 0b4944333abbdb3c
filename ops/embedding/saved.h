// An embedding's entries in a state_dict. docs/architecture.md describes them.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "backend/runtime/internal_api.h"
#include "ops/embedding/index.h"

namespace pinion::embedding {

// The first four are always there, and the last four only together.
inline constexpr std::array kEntryNames{"weight",       "keys",         "key_text",
                                        "key_kind",     "seed",         "ages",
                                        "waiting_keys", "waiting_text", "waiting_counts"};

// In that order.
using Entries = std::vector<std::pair<std::string, at::Tensor>>;

PINION_INTERNAL Entries entries_of(const at::Tensor& weight, const Keys& keys,
                                   const std::string& kind);

// With a seed, they also have what a run needs to go on exactly. Only the weight is not a copy.
Entries entries_of(const at::Tensor& weight, const Index& index, std::optional<int64_t> seed);

struct Restored {
  Index index;
  std::optional<int64_t> seed;
};

// Throws c10::ValueError if the entries are damaged, or do not fit the width or the limits.
Restored restore(const Entries& entries, int64_t width, const Limits& limits, at::Device device);

}  // namespace pinion::embedding
