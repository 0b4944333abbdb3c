// Turns keys and queries into the 64-bit words that a table stores, so that numbers compare by
// value. A table of uint64 keys holds unsigned words, and any other table signed ones.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>

namespace pinion::hash {

// Contiguous int64, in the shape of the keys. Throws unless they are integers.
at::Tensor encode_keys(const at::Tensor& keys);

struct Queries {
  at::Tensor words;  // contiguous int64
  at::Tensor valid;  // contiguous bool, false where no key can be equal; undefined if never
};

Queries encode_queries(const at::Tensor& query, const std::optional<at::Tensor>& valid,
                       at::ScalarType key_dtype);

// One element of a key or query tensor, by its flat position, for messages.
std::string describe_key(const at::Tensor& keys, int64_t position);

}  // namespace pinion::hash
