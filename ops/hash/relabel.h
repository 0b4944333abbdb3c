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

// Avoids PyTorch's generator, so building a table does not alter a seeded program's random numbers.
uint64_t fresh_seed();

}  // namespace pinion::hash
