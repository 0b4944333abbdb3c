// Which rank of a sharded table owns a key.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include <cstdint>
#include <string>

#include "backend/runtime/internal_api.h"

namespace pinion::hash {

// Maps a vector of numbers or times on the CPU to 64-bit words. Each word depends only on the
// item's value.
at::Tensor value_words(const at::Tensor& items, const std::string& kind);

// The owner of each of a vector of keys on the CPU. It depends only on the key's value, and
// not on its dtype or time unit, or on a table's seed.
PINION_INTERNAL at::Tensor owners(const Keys& keys, const std::string& kind, int64_t ranks);

}  // namespace pinion::hash
