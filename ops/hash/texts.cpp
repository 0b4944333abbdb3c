#include "ops/hash/texts.h"

#include <algorithm>
#include <span>

#include "backend/hash/cpu_kernels.h"
#include "backend/torch/threads.h"
#include "ops/memory/huge_pages.h"

namespace pinion::hash {

Keys checked_texts(const Keys& keys) {
  TORCH_CHECK_TYPE(keys.text && keys.items.is_cpu() && keys.items.scalar_type() == at::kLong &&
                       keys.text->is_cpu() && keys.text->scalar_type() == at::kByte,
                   "strings must be int64 ends and uint8 text, both on the CPU");
  const at::Tensor items = keys.items.contiguous();
  const std::span ends(items.const_data_ptr<int64_t>(), items.numel());
  TORCH_CHECK_VALUE(ends.empty() || (ends.front() >= 0 && ends.back() <= keys.text->numel() &&
                                     std::ranges::is_sorted(ends)),
                    "the ends of the strings must be in order and within their text");
  return {items, keys.text->contiguous()};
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
