// Numbers the distinct keys in order of first occurrence.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include <cstdint>

#include "backend/runtime/internal_api.h"

namespace pinion::hash {

struct Relabelled {
  Keys distinct;    // a vector
  at::Tensor rows;  // each key's number, in the keys' shape
};

// The numbers start at 0. Both results are on the keys' device.
PINION_INTERNAL Relabelled relabel(const Keys& keys);

// Not from PyTorch's generator: building a table must not change a seeded program's numbers.
uint64_t fresh_seed();

}  // namespace pinion::hash
