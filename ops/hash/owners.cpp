#include "ops/hash/owners.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/imag.h>
#include <ATen/ops/real.h>

#include <algorithm>
#include <span>

#include "ops/hash/key_types.h"
#include "ops/hash/numbers.h"
#include "ops/hash/texts.h"

namespace pinion::hash {
namespace {

constexpr int64_t kLowHalf = 0xFFFFFFFF;
constexpr std::array<int64_t, 2> kOwnerFactors{0x2545F4914F6CDD1D, 0x5851F42D4C957F2D};

uint64_t mixed(uint64_t word) {
  for (const int64_t factor : kOwnerFactors) {
    word = (word ^ (word >> 32U)) * static_cast<uint64_t>(factor);
  }
  return word;
}

at::Tensor high_halves(const at::Tensor& words) {
  return words.bitwise_right_shift(32).bitwise_and_(kLowHalf);
}

// The same with PyTorch's operators, so that keys on a GPU stay there.
at::Tensor mixed(at::Tensor words) {
  for (const int64_t factor : kOwnerFactors) {
    words = high_halves(words).bitwise_xor_(words).mul_(factor);
  }
  return words;
}

// A whole number of up to 64 bits maps to its integer bits, whatever its dtype.
at::Tensor whole_number_words(const at::Tensor& numbers) {
  if (numbers.is_complex()) {
    return mixed(whole_number_words(at::imag(numbers))).add_(whole_number_words(at::real(numbers)));
  }
  at::Tensor words = number_words(numbers, numbers.scalar_type()).values;
  if (numbers.is_floating_point()) {
    for (const at::ScalarType dtype : {at::kUInt64, at::kLong}) {
      const auto [whole, exact] = number_words(numbers, dtype);
      words = whole.where(exact, words);
    }
  }
  return words;
}

// Whole nanoseconds, modulo 2^64.
at::Tensor time_words(const at::Tensor& ticks, Attoseconds unit) {
  constexpr Attoseconds kNanosecond = 1'000'000'000;
  return unit >= kNanosecond ? ticks.mul(static_cast<int64_t>(unit / kNanosecond))
                             : ticks.floor_divide(static_cast<int64_t>(kNanosecond / unit));
}

at::Tensor unseeded_text_words(const Keys& keys) {
  const Keys checked = checked_texts(keys);
  const PinionHashText texts = as_texts(checked);
  at::Tensor words = at::empty({keys.count()}, at::kLong);
  auto* word = static_cast<uint64_t*>(words.mutable_data_ptr());
  for (int64_t i = 0; i < keys.count(); ++i) {
    const Text text = text_at(texts, i);
    uint64_t sum = 0;
    for (uint64_t place = 0; place < text.size; ++place) {
      sum += mixed(place << 8U | text.bytes[place]);
    }
    word[i] = sum;
  }
  return words;
}

}  // namespace

at::Tensor value_words(const at::Tensor& items, const std::string& kind) {
  return is_time_kind(kind) ? time_words(items, time_unit(kind)) : whole_number_words(items);
}

at::Tensor owners(const Keys& keys, const std::string& kind, int64_t ranks) {
  const bool are_words = kind == kNumberKind && keys.items.scalar_type() == at::kLong;
  const at::Tensor words = keys.text   ? unseeded_text_words(keys)
                           : are_words ? keys.items.contiguous()
                                       : value_words(keys.items, kind).contiguous();
  at::Tensor owners = at::detail::empty_cpu({keys.count()}, at::kLong);
  std::ranges::transform(std::span(words.const_data_ptr<int64_t>(), words.numel()),
                         owners.mutable_data_ptr<int64_t>(),
                         [&](uint64_t word) { return ((mixed(word) >> 32U) * ranks) >> 32U; });
  return owners;
}

}  // namespace pinion::hash
