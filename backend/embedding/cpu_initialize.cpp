#include <pinion/embedding_initializer.h>
#include <pinion/threads.hpp>

#include <algorithm>
#include <array>
#include <cmath>

#include "backend/embedding/cpu_kernels.h"
#include "backend/embedding/cpu_parts.h"

namespace pinion::embedding {
namespace {

constexpr uint32_t kPairs = 16;
using Block = std::array<float, size_t{2} * kPairs>;

Block draw_normal(uint64_t stream, uint32_t first_pair) {
  std::array<float, kPairs> firsts;
  std::array<float, kPairs> seconds;
#pragma GCC unroll 1  // so that it is vectorised
  for (uint32_t pair = 0; pair < kPairs; ++pair) {
    const PinionNormalPair numbers = pinion_normal_pair(stream, first_pair + pair);
    firsts[pair] = numbers.first;
    seconds[pair] = numbers.second;
  }
  Block block;  // in the order of pinion_initial_number()
  for (uint32_t pair = 0; pair < kPairs; pair += 8) {
    std::copy_n(&firsts[pair], 8, &block[size_t{2} * pair]);
    std::copy_n(&seconds[pair], 8, &block[(2 * pair) + 8]);
  }
  return block;
}

Block draw_uniform(uint64_t stream, uint32_t first) {
  Block block;
#pragma omp simd
  for (uint32_t i = 0; i < block.size(); ++i) {
    block[i] = pinion_uniform(stream, first + i);
  }
  return block;
}

// A truncated normal number, by rejection from uniform ones. These come only from where the density
// is at least e^-18 of its peak, so that few are rejected however far out the bounds are.
float draw_between(uint64_t stream, double low, double high) {
  const double peak = std::clamp(0.0, low, high);
  const double reach = std::sqrt((peak * peak) + 36);
  low = std::max(low, -reach);
  high = std::min(high, reach);
  for (;;) {
    stream = mix64(stream + 0x9E3779B97F4A7C15);
    const double x = low + ((high - low) * static_cast<double>(stream >> 32U) * 0x1p-32);
    const float chance = static_cast<float>((stream & 0xFFFFFFU) | 1U) * 0x1p-24F;
    if (2 * pinion_logarithm(chance) <= (peak - x) * (peak + x)) {
      return static_cast<float>(x);
    }
  }
}

template <class Element>
void draw_rows(const Initialize& request, uint64_t begin, uint64_t end) {
  const auto [uniform, scale, shift, low, high] = request.initializer;
  const bool is_truncated = request.initializer.is_truncated();
  const uint64_t width = request.width;
  const auto scaled = [factor = static_cast<RealOf<Element>>(scale),
                       term = static_cast<RealOf<Element>>(shift)](float x) {
    return narrow<Element>((factor * x) + term);
  };
  for (uint64_t i = begin; i < end; ++i) {
    const uint64_t stream = pinion_row_stream(request.keys[i], request.seed);
    Element* row = static_cast<Element*>(request.out) + (i * width);
    for (uint64_t column = 0; column < width; column += Block().size()) {
      Block block = uniform ? draw_uniform(stream, column) : draw_normal(stream, column / 2);
      for (uint64_t k = 0; is_truncated && k < block.size(); ++k) {
        if (block[k] < low || block[k] > high) {
          block[k] = draw_between(stream ^ mix64(column + k), low, high);
        }
      }
      if (column + block.size() <= width) {
        std::ranges::transform(block, row + column, scaled);
      } else {
        std::transform(block.begin(), block.begin() + (width - column), row + column, scaled);
      }
    }
  }
}

}  // namespace

void cpu_initialize(const Initialize& request, const PinionThreads& threads, VectorPath path) {
  with_cpu_element(request.type, [&]<class Element>(Element) {
    Partition(threads, request.keys.size(), grain_for(request.width))
        .run([&](int32_t, uint64_t begin, uint64_t end) {
          run_vectorised(path, [&](auto) { draw_rows<Element>(request, begin, end); });
        });
  });
}

}  // namespace pinion::embedding
