// Which rank of a sharded table owns a key.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include <cstdint>
#include <string>

namespace pinion::hash {

// The owner of each of a vector of keys, on their device. It depends only on the key's value, and
// not on its dtype or time unit, or on a table's seed.
at::Tensor owners(const Keys& keys, const std::string& kind, int64_t ranks);

}  // namespace pinion::hash
