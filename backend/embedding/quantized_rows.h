// The quantised row of pinion/embedding_extension.h, for the CPU and for CUDA.
#pragma once

#include <pinion/embedding_extension.h>

#include <cstdint>

#include "backend/embedding/elements.h"

namespace pinion::embedding {

struct Affine {
  float scale;
  float offset;

  [[nodiscard]] PINION_HOST_DEVICE float operator()(int32_t code) const {
    return (static_cast<float>(code) * scale) + offset;
  }
};

PINION_HOST_DEVICE inline uint64_t row_bytes_of(const PinionEmbeddingExpand& expand) {
  return PINION_QUANTIZED_ROW_BYTES(expand.width, expand.bits);
}

// The row that result `i` comes from, or null.
PINION_HOST_DEVICE inline const uint8_t* codes_of(const PinionEmbeddingExpand& expand, uint64_t i) {
  const uint64_t row = expand.rows != nullptr ? static_cast<uint64_t>(expand.rows[i]) : i;
  return row < expand.row_count
             ? static_cast<const uint8_t*>(expand.table) + (row * row_bytes_of(expand))
             : nullptr;
}

PINION_HOST_DEVICE inline Affine affine_of(const uint8_t* codes, uint64_t row_bytes) {
  return *reinterpret_cast<const Affine*>(codes + row_bytes - sizeof(Affine));
}

}  // namespace pinion::embedding
