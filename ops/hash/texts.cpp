#include "ops/hash/texts.h"

#include <algorithm>
#include <span>
#include <utility>

#include "backend/hash/cpu_kernels.h"
#include "backend/torch/threads.h"
#include "ops/memory/huge_pages.h"

namespace pinion::hash {

Keys contiguous_texts(const Keys& keys) {
  TORCH_CHECK_TYPE(keys.text && keys.items.is_cpu() && keys.items.scalar_type() == at::kLong &&
                       keys.text->is_cpu() && keys.text->scalar_type() == at::kByte,
                   "strings must be int64 ends and uint8 text, both on the CPU");
  return {keys.items.contiguous(), keys.text->contiguous()};
}

void check_ends(std::span<const int64_t> ends, const PinionHashText& texts) {
  TORCH_CHECK_VALUE(
      ends.empty() || (ends.front() >= 0 && std::cmp_less_equal(ends.back(), texts.byte_count) &&
                       std::ranges::is_sorted(ends)),
      "the ends of the strings must be in order and within their text");
}

Keys checked_texts(const Keys& keys) {
  Keys own = contiguous_texts(keys);
  const PinionHashText texts = as_texts(own);
  check_ends(std::span(texts.ends, own.count()), texts);
  return own;
}

PinionHashText as_texts(const Keys& keys) {
  if (!keys.text) {
    return {};
  }
  return {.ends = keys.items.const_data_ptr<int64_t>(),
          .bytes = keys.text->const_data_ptr<uint8_t>(),
          .byte_count = static_cast<uint64_t>(keys.text->numel())};
}

at::Tensor text_words(const Keys& keys, uint64_t seed) {
  at::Tensor words = empty_on_huge_pages(keys.items.sizes(), at::kLong);
  cpu_hash_texts(as_texts(keys),
                 std::span(static_cast<uint64_t*>(words.mutable_data_ptr()), words.numel()), seed,
                 torch_threads());
  return words;
}

}  // namespace pinion::hash
