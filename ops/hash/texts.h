// Keys that are strings, as the kernels take them.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include <cstdint>

#include "backend/hash/text.h"

namespace pinion::hash {

// The same strings, contiguous. Throws unless they are on the CPU with their ends in order.
Keys checked_texts(const Keys& keys);

// Addresses in contiguous strings, on any device. All null for numbers.
PinionHashText as_texts(const Keys& keys);

// The words of checked strings, in their shape.
at::Tensor text_words(const Keys& keys, uint64_t seed);

}  // namespace pinion::hash
