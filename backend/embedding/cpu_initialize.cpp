// Resumed runs depend on these exact numbers. They use only operations that IEEE 754 defines to the
// last bit, and so no logarithm or sine from the system's library.
#include <pinion/threads.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "backend/embedding/cpu_kernels.h"
#include "backend/embedding/cpu_parts.h"
#include "backend/embedding/rules.h"

namespace pinion::embedding {
namespace {

constexpr uint32_t kPairs = 8;
using Block = std::array<float, size_t{2} * kPairs>;

uint32_t mix32(uint32_t word) {
  word = scramble(word);
  return word ^ (word >> 16U);
}

// With x = 2^e * m and m near 1, log(m) = 2 * atanh((m - 1) / (m + 1)), whose series is short.
float logarithm(float x) {
  constexpr uint32_t kRootOfHalf = 0x3F3504F3;
  const uint32_t shifted = same_bits<uint32_t>(x) + (0x3F800000U - kRootOfHalf);
  const auto exponent = static_cast<float>(static_cast<int32_t>(shifted >> 23U) - 127);
  const auto mantissa = same_bits<float>((shifted & 0x7FFFFFU) + kRootOfHalf);
  const float t = (mantissa - 1) / (mantissa + 1);
  const float t2 = t * t;
  const float series = 2 + (t2 * ((2.F / 3) + (t2 * ((2.F / 5) + (t2 * (2.F / 7))))));
  return (exponent * std::numbers::ln2_v<float>)+(t * series);
}

// The Box-Muller transform. The angle is drawn in an eighth of the circle, where Taylor's series is
// short, and three more bits reflect it into the others.
Block draw_normal(uint64_t stream, uint32_t first_pair) {
  const auto low = static_cast<uint32_t>(stream);
  const auto high = static_cast<uint32_t>(stream >> 32U);
  Block block;
#pragma omp simd
  for (uint32_t pair = 0; pair < kPairs; ++pair) {
    const uint32_t counter = mix32(low + ((first_pair + pair) * 0x9E3779B9U));
    const uint32_t for_radius = mix32(counter ^ high);
    const uint32_t for_angle = mix32(for_radius + counter);
    const float uniform =
        static_cast<float>(static_cast<int32_t>((for_radius >> 1U) | 1U)) * 0x1p-31F;
    const float radius = std::sqrt(-2 * logarithm(uniform));
    const float x = static_cast<float>(static_cast<int32_t>(for_angle >> 3U)) *
                    (0x1p-31F * std::numbers::pi_v<float>);
    const float x2 = x * x;
    const float sine = x * (1 - (x2 * ((1.F / 6) - (x2 * ((1.F / 120) - (x2 * (1.F / 5040)))))));
    const float cosine = std::sqrt(1 - (sine * sine));
    const bool swap = (for_angle & 4U) != 0;
    const auto with_sign = [&](float size, uint32_t bit) {
      return same_bits<float>(same_bits<uint32_t>(radius * size) ^ ((for_angle >> bit) << 31U));
    };
    block[pair] = with_sign(swap ? sine : cosine, 0);
    block[kPairs + pair] = with_sign(swap ? cosine : sine, 1);
  }
  return block;
}

Block draw_uniform(uint64_t stream, uint32_t first) {
  Block block;
#pragma omp simd
  for (uint32_t i = 0; i < block.size(); ++i) {
    const uint32_t counter = mix32(static_cast<uint32_t>(stream) + ((first + i) * 0x9E3779B9U));
    const uint32_t bits = mix32(counter ^ static_cast<uint32_t>(stream >> 32U)) >> 8U;
    block[i] = static_cast<float>(static_cast<int32_t>(bits)) * 0x1p-24F;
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
    if (2 * logarithm(chance) <= (peak - x) * (peak + x)) {
      return static_cast<float>(x);
    }
  }
}

template <class Element>
void draw_rows(const Initialize& request, uint64_t begin, uint64_t end) {
  const auto [uniform, scale, shift, low, high] = request.initializer;
  const bool is_truncated = !uniform && (low > -7 || high < 7);  // no normal draw is further out
  const uint64_t width = request.width;
  const uint64_t seed = mix64(request.seed + 0x9E3779B97F4A7C15);
  const auto scaled = [factor = static_cast<RealOf<Element>>(scale),
                       term = static_cast<RealOf<Element>>(shift)](float x) {
    return narrow<Element>((factor * x) + term);
  };
  for (uint64_t i = begin; i < end; ++i) {
    const uint64_t stream = mix64(mix64(request.keys[i]) ^ seed);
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
          hash::run_on(path, [&](auto) { draw_rows<Element>(request, begin, end); });
        });
  });
}

}  // namespace pinion::embedding
