#include "ops/hash/numbers.h"

#include <ATen/ops/imag.h>
#include <ATen/ops/real.h>
#include <ATen/ops/view_as_real.h>

#include <array>
#include <bit>
#include <charconv>
#include <limits>

namespace pinion::hash {
namespace {

// Few kernels support uint64, so integers are compared by their bits as int64.
at::Tensor integer_bits(const at::Tensor& integers) {
  if (integers.scalar_type() == at::kLong) {
    return integers;
  }
  return integers.scalar_type() == at::kUInt64 ? integers.view(at::kLong) : integers.to(at::kLong);
}

// To int64 or uint64.
Converted to_wide_integers(const at::Tensor& numbers, at::ScalarType dtype) {
  const bool to_unsigned = dtype == at::kUInt64;
  if (!numbers.is_floating_point()) {
    const at::Tensor bits = integer_bits(numbers);
    // With the top bit set, a word means different numbers as signed and as unsigned.
    const bool same_sign = to_unsigned == (numbers.scalar_type() == at::kUInt64);
    return {.values = to_unsigned ? bits.view(dtype) : bits,
            .exact = same_sign ? at::Tensor() : bits.ge(0)};
  }
  const at::Tensor wide = numbers.to(at::kDouble);
  const at::Tensor exact = wide.eq(wide.trunc())
                               .logical_and_(wide.ge(to_unsigned ? 0.0 : -0x1p63))
                               .logical_and_(wide.lt(to_unsigned ? 0x1p64 : 0x1p63));
  return {.values = wide.masked_fill(exact.logical_not(), 0).to(dtype), .exact = exact};
}

Converted to_integers(const at::Tensor& numbers, at::ScalarType dtype) {
  Converted wide = to_wide_integers(numbers, word_dtype(dtype));
  if (wide.values.scalar_type() == dtype) {
    return wide;
  }
  const at::Tensor narrow = wide.values.to(dtype);
  return {.values = narrow, .exact = both(wide.exact, narrow.to(at::kLong).eq(wide.values))};
}

Converted to_floats(const at::Tensor& numbers, at::ScalarType dtype) {
  const at::Tensor floats = numbers.to(dtype);
  if (!numbers.is_floating_point()) {
    const Converted back = to_wide_integers(floats, word_dtype(numbers.scalar_type()));
    return {.values = floats,
            .exact = both(back.exact, integer_bits(back.values).eq(integer_bits(numbers)))};
  }
  if (dtype == at::kDouble) {
    return {.values = floats, .exact = {}};
  }
  const at::Tensor wide = numbers.to(at::kDouble);
  return {.values = floats, .exact = floats.to(at::kDouble).eq(wide).logical_or_(wide.isnan())};
}

Converted to_complex(const at::Tensor& numbers, at::ScalarType dtype) {
  const at::ScalarType part = c10::toRealValueType(dtype);
  if (!numbers.is_complex()) {
    const Converted real = cast_exactly(numbers, part);
    return {.values = real.values.to(dtype), .exact = real.exact};
  }
  return {.values = numbers.to(dtype),
          .exact = both(cast_exactly(at::real(numbers), part).exact,
                        cast_exactly(at::imag(numbers), part).exact)};
}

// Gives all zeros one bit pattern, and all NaNs another. Integer operations ignore flush-to-zero.
template <class Float, class Bits>
at::Tensor canonical_bits(const at::Tensor& floats) {
  using Limits = std::numeric_limits<Float>;
  const at::Tensor bits = floats.view(c10::CppTypeToScalarType<Bits>::value);
  const at::Tensor magnitude = bits.bitwise_and(std::numeric_limits<Bits>::max());
  return bits.masked_fill(magnitude.eq(0), 0)
      .masked_fill_(magnitude.gt(std::bit_cast<Bits>(Limits::infinity())),
                    std::bit_cast<Bits>(Limits::quiet_NaN()));
}

std::string shortest(double number) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr};
}

}  // namespace

at::ScalarType word_dtype(at::ScalarType dtype) {
  if (c10::isComplexType(dtype)) {
    return at::kComplexFloat;
  }
  if (c10::isFloatingType(dtype)) {
    return at::kDouble;
  }
  return dtype == at::kUInt64 ? at::kUInt64 : at::kLong;
}

at::Tensor both(const at::Tensor& mask, const at::Tensor& other) {
  if (mask.defined() && other.defined()) {
    return mask.logical_and(other);
  }
  return mask.defined() ? mask : other;
}

int64_t first_true(const at::Tensor& mask) {
  const at::Tensor positions = mask.reshape(-1).nonzero();
  return positions.numel() > 0 ? positions[0].item<int64_t>() : -1;
}

Converted cast_exactly(const at::Tensor& numbers, at::ScalarType dtype) {
  if (numbers.scalar_type() == dtype) {
    return {.values = numbers, .exact = {}};
  }
  if (c10::isComplexType(dtype)) {
    return to_complex(numbers, dtype);
  }
  if (numbers.is_complex()) {
    const Converted real = cast_exactly(at::real(numbers), dtype);
    return {.values = real.values, .exact = both(real.exact, at::imag(numbers).eq(0))};
  }
  return c10::isFloatingType(dtype) ? to_floats(numbers, dtype) : to_integers(numbers, dtype);
}

at::Tensor cast_keys(const at::Tensor& numbers, at::ScalarType dtype) {
  const auto [values, exact] = cast_exactly(numbers, dtype);
  const int64_t unfit = exact.defined() ? first_true(exact.logical_not()) : -1;
  TORCH_CHECK_VALUE(unfit < 0, "the key ", describe_number(numbers.reshape(-1)[unfit]),
                    " does not fit the table's dtype ", dtype);
  return values;
}

Converted number_words(const at::Tensor& numbers, at::ScalarType key_dtype) {
  const Converted cast = cast_exactly(numbers, word_dtype(key_dtype));
  const at::Tensor values = cast.values.contiguous();
  if (values.is_complex()) {
    const at::Tensor halves = canonical_bits<float, int32_t>(at::view_as_real(values));
    return {.values = halves.view(-1).view(at::kLong).view(values.sizes()), .exact = cast.exact};
  }
  return {.values = values.is_floating_point() ? canonical_bits<double, int64_t>(values)
                                               : integer_bits(values),
          .exact = cast.exact};
}

void check_key_dtype(at::ScalarType dtype) {
  TORCH_CHECK_TYPE(c10::isIntegralType(dtype, /*includeBool=*/true) || c10::isFloatingType(dtype) ||
                       c10::isComplexType(dtype),
                   "keys must be numbers, not ", dtype);
  TORCH_CHECK_VALUE(c10::elementSize(dtype) <= sizeof(uint64_t), "Received invalid dtype '", dtype,
                    "' with ", c10::elementSize(dtype), " bytes: a number key has at most 8");
}

std::string describe_number(const at::Tensor& number) {
  const at::Tensor one = number.cpu();
  if (one.is_complex()) {
    return c10::str(one.item<c10::complex<double>>());
  }
  if (one.is_floating_point()) {
    const std::string digits = shortest(one.to(at::kDouble).item<double>());
    return digits.find_first_not_of("-0123456789") == std::string::npos ? digits + ".0" : digits;
  }
  const auto bits = integer_bits(one).item<int64_t>();
  return one.scalar_type() == at::kUInt64 ? std::to_string(static_cast<uint64_t>(bits))
                                          : std::to_string(bits);
}

}  // namespace pinion::hash
