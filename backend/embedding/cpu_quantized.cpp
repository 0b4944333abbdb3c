#include "backend/embedding/cpu_quantized.h"

#include <pinion/threads.hpp>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <mutex>

#include "backend/embedding/cpu_parts.h"
#include "backend/embedding/quantized_rows.h"
#include "backend/hash/cpu_kernels.h"

namespace pinion::embedding {
namespace {

constexpr uint64_t kRowsAhead = 32;

// Rounds up to a normal number with 16 significant bits.
float short_scale(float scale) {
  const auto bits = same_bits<uint32_t>(std::max(scale, std::numeric_limits<float>::min()));
  return same_bits<float>((bits + 0xFFU) & ~0xFFU);
}

bool quantize_row(const float* row, uint64_t width, uint32_t bits, uint8_t* out) {
  float least = width > 0 ? row[0] : 0;
  float most = least;
  float poison = 0;  // NaN if any element is not finite
#pragma omp simd reduction(min : least) reduction(max : most) reduction(+ : poison)
  for (uint64_t i = 0; i < width; ++i) {
    least = std::min(least, row[i]);
    most = std::max(most, row[i]);
    poison += row[i] * 0;
  }
  const auto top = static_cast<int32_t>((1U << bits) - 1);
  // Adding 0 makes the offset the same whichever of 0 and -0 came first.
  const Affine affine{short_scale((most - least) / static_cast<float>(top)), least + 0};
  if (poison != 0 || !std::isfinite(affine(top))) {
    return false;
  }
  const auto code = [&](uint64_t i) {
    const float steps = (row[i] - affine.offset) / affine.scale;
    return static_cast<uint32_t>(static_cast<int32_t>((steps + 0x1p23F) - 0x1p23F));  // to nearest
  };
  const uint64_t bytes = PINION_QUANTIZED_ROW_BYTES(width, bits);
  std::memset(out, 0, bytes);
  if (bits == 8) {
#pragma omp simd
    for (uint64_t i = 0; i < width; ++i) {
      out[i] = static_cast<uint8_t>(code(i));
    }
  } else {
    for (uint64_t i = 0; i < width; ++i) {
      out[i / 2] |= code(i) << (i % 2 * 4);
    }
  }
  std::memcpy(out + bytes - sizeof(affine), &affine, sizeof(affine));
  return true;
}

template <class Element, uint32_t kBits>
void expand_row(const uint8_t* codes, Affine affine, uint64_t width, Element* out) {
  if constexpr (kBits == 8) {
#pragma omp simd
    for (uint64_t i = 0; i < width; ++i) {
      out[i] = narrow<Element>(affine(codes[i]));
    }
  } else {
    constexpr uint64_t kInWord = 8;
    uint64_t i = 0;
    for (; i + kInWord <= width; i += kInWord) {
      uint32_t word = 0;
      std::memcpy(&word, codes + (i / 2), sizeof(word));
#pragma omp simd
      for (uint32_t lane = 0; lane < kInWord; ++lane) {
        out[i + lane] = narrow<Element>(affine(static_cast<int32_t>((word >> (4 * lane)) & 15U)));
      }
    }
    for (; i < width; ++i) {
      const uint32_t byte = codes[i / 2];
      out[i] = narrow<Element>(affine(static_cast<int32_t>((byte >> (i % 2 * 4)) & 15U)));
    }
  }
}

template <class Element, uint32_t kBits>
void expand_range(const PinionEmbeddingExpand& request, uint64_t begin, uint64_t end) {
  const PinionEmbeddingExpand expand = request;  // which no store can change
  const uint64_t bytes = row_bytes_of(expand);
  const auto prefetch = [&](uint64_t i) {
    if (const uint8_t* codes = i < end ? codes_of(expand, i) : nullptr) {
      prefetch_row(codes, bytes);
      prefetch_row(codes + bytes - 1, 1);
    }
  };
  for (uint64_t i = begin; i < begin + kRowsAhead; ++i) {
    prefetch(i);
  }
  for (uint64_t i = begin; i < end; ++i) {
    prefetch(i + kRowsAhead);
    Element* out = static_cast<Element*>(expand.out) + (i * expand.width);
    if (const uint8_t* codes = codes_of(expand, i)) {
      expand_row<Element, kBits>(codes, affine_of(codes, bytes), expand.width, out);
    } else {
      std::fill_n(out, expand.width, narrow<Element>(expand.fill));
    }
  }
}

void expand_part(const PinionEmbeddingExpand& expand, uint64_t begin, uint64_t end,
                 hash::VectorPath path) {
  with_element(expand.type, [&]<class Element>(Element) {
    hash::run_on(path, [&](auto) {
      expand.bits == 8 ? expand_range<Element, 8>(expand, begin, end)
                       : expand_range<Element, 4>(expand, begin, end);
    });
  });
}

}  // namespace

int64_t cpu_quantize(const Quantize& request, const PinionThreads& threads) {
  const uint64_t bytes = PINION_QUANTIZED_ROW_BYTES(request.width, request.bits);
  std::mutex mutex;  // guards `first_bad`
  uint64_t first_bad = UINT64_MAX;
  const Partition parts(threads, request.count, grain_for(request.width));
  parts.run([&](int32_t, uint64_t begin, uint64_t end) {
    for (uint64_t i = begin; i < end; ++i) {
      if (!quantize_row(request.rows + (i * request.width), request.width, request.bits,
                        request.out + (i * bytes))) {
        const std::scoped_lock lock(mutex);
        first_bad = std::min(first_bad, i);
        return;
      }
    }
  });
  return static_cast<int64_t>(first_bad);
}

void cpu_expand(const PinionEmbeddingExpand& expand, const PinionThreads& threads,
                hash::VectorPath path) {
  Partition(threads, expand.count, grain_for(expand.width))
      .run([&](int32_t, uint64_t begin, uint64_t end) { expand_part(expand, begin, end, path); });
}

void cpu_find_and_expand(const PinionHashLookup& lookup, const PinionEmbeddingExpand& expand,
                         const PinionThreads& threads) {
  const uint64_t out_bytes = expand.width * (expand.type == PINION_TYPE_FLOAT32 ? 4 : 2);
  const hash::VectorPath path = hash::best_vector_path();
  hash::cpu_lookup_in_batches(
      lookup, threads, grain_for(expand.width), [&](uint64_t first, std::span<const int64_t> rows) {
        PinionEmbeddingExpand batch = expand;
        batch.rows = rows.data();
        batch.out = static_cast<std::byte*>(expand.out) + (first * out_bytes);
        expand_part(batch, 0, rows.size(), path);
      });
}

}  // namespace pinion::embedding
