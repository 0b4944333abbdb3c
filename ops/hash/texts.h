// Keys that are strings, as the kernels take them.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include <cstdint>
#include <span>

#include "backend/hash/text.h"

namespace pinion::hash {

// The same strings, contiguous. Throws unless they are on the CPU.
Keys contiguous_texts(const Keys& keys);
// Throws unless these ends are in order, and within the text.
void check_ends(std::span<const int64_t> ends, const PinionHashText& texts);
// Both of those, for all the strings.
Keys checked_texts(const Keys& keys);

// The addresses of contiguous string keys, on any device. All are null for number keys.
PinionHashText as_texts(const Keys& keys);

// The hashes of strings from checked_texts(), in the keys' shape.
at::Tensor text_words(const Keys& keys, uint64_t seed);

}  // namespace pinion::hash
