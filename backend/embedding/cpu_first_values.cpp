// Resumed runs depend on these exact numbers. They use only operations that IEEE 754 defines to the
// last bit, and so no logarithm or sine from the system's library.
#include <pinion/threads.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "backend/embedding/cpu_kernels.h"
#include "backend/embedding/cpu_parts.h"

namespace pinion::embedding {
namespace {

constexpr uint32_t kPairs = 8;
using Block = std::array<float, size_t{2} * kPairs>;

// Both mixers are bijections, in which each bit of the input changes each bit of the output.
uint64_t mix64(uint64_t word) {
  word = (word ^ (word >> 30U)) * 0xBF58476D1CE4E5B9;
  word = (word ^ (word >> 27U)) * 0x94D049BB133111EB;
  return word ^ (word >> 31U);
}

uint32_t mix32(uint32_t word) {
  word = (word ^ (word >> 16U)) * 0x85EBCA6BU;
  word = (word ^ (word >> 13U)) * 0xC2B2AE35U;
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
Block draw(uint64_t stream, uint32_t first_pair) {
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

template <class Element>
void draw_rows(const FirstValues& request, uint64_t begin, uint64_t end) {
  const uint64_t width = request.width;
  const uint64_t seed = mix64(request.seed + 0x9E3779B97F4A7C15);
  const auto deviation = static_cast<RealOf<Element>>(request.deviation);
  const auto scaled = [=](float normal) { return narrow<Element>(deviation * normal); };
  for (uint64_t i = begin; i < end; ++i) {
    const uint64_t stream = mix64(mix64(request.keys[i]) ^ seed);
    Element* row = static_cast<Element*>(request.out) + (i * width);
    for (uint64_t column = 0; column < width; column += Block().size()) {
      const Block block = draw(stream, column / 2);
      if (column + block.size() <= width) {
        std::ranges::transform(block, row + column, scaled);
      } else {
        std::transform(block.begin(), block.begin() + (width - column), row + column, scaled);
      }
    }
  }
}

}  // namespace

void cpu_first_values(const FirstValues& request, const PinionThreads& threads, VectorPath path) {
  with_cpu_element(request.type, [&]<class Element>(Element) {
    Partition(threads, request.keys.size(), grain_for(request.width))
        .run([&](int32_t, uint64_t begin, uint64_t end) {
          hash::run_on(path, [&](auto) { draw_rows<Element>(request, begin, end); });
        });
  });
}

}  // namespace pinion::embedding
