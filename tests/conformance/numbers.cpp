#include "tests/conformance/numbers.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

namespace pinion::conformance {
namespace {

constexpr Exact kInfinity = std::numeric_limits<Exact>::infinity();
constexpr Exact kNan = std::numeric_limits<Exact>::quiet_NaN();

Exact two_to(int power) {
  return std::ldexp(Exact{1}, power);
}

uint64_t sign_bit(const Format& format) {
  return uint64_t{1} << ((8 * format.bytes) - 1);
}

uint64_t all_bits(const Format& format) {
  return (2 * sign_bit(format)) - 1;
}

// The lowest bit of the exponent.
uint64_t hidden_bit(const Format& format) {
  return uint64_t{1} << static_cast<unsigned>(format.digits - 1);
}

uint64_t infinity_bits(const Format& format) {
  return sign_bit(format) - hidden_bit(format);
}

// The power of two of the smallest subnormal number.
int least_power(const Format& format) {
  const auto bias = static_cast<int>(infinity_bits(format) / hidden_bit(format) / 2);
  return 2 - bias - format.digits;
}

// Sizes at which some type runs out of range or of digits.
std::vector<Exact> edge_sizes() {
  std::vector<Exact> sizes{0, 0.4L, 0.5L, 0.999L, 1.5L, 2.5L, 3, 100.7L, kInfinity};
  for (const int power : {0, 7, 8, 11, 15, 16, 24, 31, 32, 53, 62, 63}) {
    for (const Exact step : {-1.0L, -0.25L, 0.0L, 1.0L}) {
      sizes.push_back(two_to(power) + step);
    }
  }
  for (const Format& format : kFormats) {
    if (!format.is_floating()) {
      continue;
    }
    // Each of these stands halfway between two neighbours.
    const Exact largest = format.value_of(infinity_bits(format) - 1);
    const Exact least = two_to(least_power(format));
    std::vector<Exact> ties{least / 2, least * 1.5L, least * (hidden_bit(format) - 0.5L),
                            largest + two_to(std::ilogb(largest) - format.digits)};
    for (const int power : {0, 13, 30, 62}) {
      for (const int halves : {1, 3}) {
        ties.push_back(two_to(power) + (halves * two_to(power - format.digits)));
      }
      ties.push_back(two_to(power) - two_to(power - format.digits - 1));
    }
    sizes.insert(sizes.end(), ties.begin(), ties.end());
    sizes.insert(sizes.end(), {least, largest});
  }
  return sizes;
}

}  // namespace

Exact Format::value_of(uint64_t bits) const {
  const bool negative = type != PINION_TYPE_UINT8 && (bits & sign_bit(*this)) != 0;
  if (!is_floating()) {
    return static_cast<Exact>(bits) - (negative ? 2 * static_cast<Exact>(sign_bit(*this)) : 0);
  }
  bits &= ~sign_bit(*this);
  if (bits >= infinity_bits(*this)) {
    return bits > infinity_bits(*this) ? kNan : (negative ? -kInfinity : kInfinity);
  }
  const uint64_t doublings = std::max<uint64_t>(bits / hidden_bit(*this), 1) - 1;
  const Exact size = std::ldexp(static_cast<Exact>(bits - (doublings * hidden_bit(*this))),
                                least_power(*this) + static_cast<int>(doublings));
  return negative ? -size : size;
}

bool Format::can_take(Exact value) const {
  return is_bool() || is_floating() ||
         (std::fabs(value) <= two_to(63) && rounded(value) == std::trunc(value));
}

uint64_t Format::bits_of(Exact value) const {
  if (is_bool()) {
    return value != 0 ? 1 : 0;
  }
  const Exact size = std::fabs(value);
  if (!is_floating()) {
    const auto whole = static_cast<uint64_t>(size);
    return (value < 0 ? -whole : whole) & all_bits(*this);
  }
  const uint64_t sign = std::signbit(value) ? sign_bit(*this) : 0;
  if (std::isnan(value)) {
    return infinity_bits(*this) | (hidden_bit(*this) / 2);
  }
  if (size == 0 || size >= two_to(3 - least_power(*this) - digits)) {
    return sign | (size == 0 ? 0 : infinity_bits(*this));
  }
  // A significand that rounds up to the next power of two carries into the exponent.
  const int last_place = std::max(std::ilogb(size) + 1 - digits, least_power(*this));
  const auto significand = static_cast<uint64_t>(std::rint(std::ldexp(size, -last_place)));
  return sign | (((last_place - least_power(*this)) * hidden_bit(*this)) + significand);
}

uint64_t Format::load(const Bytes& elements, size_t index) const {
  uint64_t bits = 0;
  std::memcpy(&bits, &elements[index * bytes], bytes);
  return bits;
}

void Format::store(Bytes& elements, size_t index, uint64_t bits) const {
  std::memcpy(&elements[index * bytes], &bits, bytes);
}

Bytes Format::elements(const std::vector<double>& values) const {
  Bytes elements(values.size() * bytes);
  for (size_t i = 0; i < values.size(); ++i) {
    store(elements, i, bits_of(values[i]));
  }
  return elements;
}

std::vector<double> Format::values(const Bytes& elements) const {
  std::vector<double> values(elements.size() / bytes);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<double>(value_of(load(elements, i)));
  }
  return values;
}

std::vector<uint64_t> Format::edges() const {
  if (is_bool()) {
    return {0, 1, 1, 0, 0, 0, 1, 1, 1};
  }
  std::vector<uint64_t> edges;
  for (const Exact size : edge_sizes()) {
    if (is_floating() || size <= two_to(63)) {
      // With its neighbours, which for infinity include the NaN that has only its lowest bit.
      for (const uint64_t bits : {bits_of(size), bits_of(-size)}) {
        edges.insert(edges.end(), {bits - 1, bits, bits + 1});
      }
    }
  }
  if (is_floating()) {
    edges.push_back(bits_of(kNan));
  }
  std::generate_n(std::back_inserter(edges), 50, std::mt19937_64(type));
  for (uint64_t& bits : edges) {
    bits &= all_bits(*this);
  }
  std::ranges::sort(edges);
  edges.erase(std::ranges::unique(edges).begin(), edges.end());
  return edges;
}

}  // namespace pinion::conformance
