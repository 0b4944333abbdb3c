#include <ATen/ops/index_select.h>
#include <pinion/keys.h>

#include <algorithm>
#include <iomanip>
#include <utility>

#include "ops/aten/rows.h"
#include "ops/hash/numbers.h"
#include "ops/hash/texts.h"
#include "ops/memory/huge_pages.h"

namespace pinion {
namespace {

// text_of(i) returns string i, and is called twice for each string.
template <class TextOf>
Keys pack(int64_t count, const TextOf& text_of) {
  at::Tensor ends = empty_on_huge_pages({count}, at::kLong);
  auto* end = ends.mutable_data_ptr<int64_t>();
  int64_t bytes = 0;
  for (int64_t i = 0; i < count; ++i) {
    end[i] = bytes += static_cast<int64_t>(text_of(i).size);
  }
  at::Tensor text = empty_on_huge_pages({bytes}, at::kByte);
  auto* next = text.mutable_data_ptr<uint8_t>();
  for (int64_t i = 0; i < count; ++i) {
    const hash::Text one = text_of(i);
    next = std::copy_n(one.bytes, one.size, next);
  }
  return {std::move(ends), std::move(text)};
}

}  // namespace

Keys::Keys(at::Tensor items, std::optional<at::Tensor> text)
    : items(std::move(items)), text(std::move(text)) {}

Keys::Keys(std::span<const std::string_view> strings)
    : Keys(pack(std::ssize(strings), [&](int64_t i) {
        return hash::Text{.bytes = reinterpret_cast<const uint8_t*>(strings[i].data()),
                          .size = strings[i].size()};
      })) {}

Keys Keys::take(const at::Tensor& positions) const {
  const at::Tensor picks = positions.to(items.device()).reshape(-1).contiguous();
  if (!text) {
    const at::Tensor bits = as_bits(items.reshape(-1));
    at::Tensor taken = empty_on_huge_pages(picks.sizes(), bits.options());
    return at::index_select_out(taken, bits, 0, picks).view(items.scalar_type());
  }
  // Only the strings that are taken are checked, as there may be far more of the others.
  const Keys own = hash::contiguous_texts(*this);
  const PinionHashText texts = hash::as_texts(own);
  const auto* pick = picks.const_data_ptr<int64_t>();
  const int64_t size = count();
  return pack(picks.numel(), [&](int64_t i) {
    TORCH_CHECK_INDEX(pick[i] >= 0 && pick[i] < size, "there is no key at position ", pick[i]);
    hash::check_ends({texts.ends + pick[i] - (pick[i] > 0 ? 1 : 0), texts.ends + pick[i] + 1},
                     texts);
    return hash::text_at(texts, pick[i]);
  });
}

Keys Keys::to(at::Device device) const {
  if (items.device() == device) {
    return *this;
  }
  return {items.to(device), text ? std::optional(text->to(device)) : std::nullopt};
}

std::string Keys::describe(int64_t position) const {
  if (!text) {
    return hash::describe_number(items.reshape(-1)[position]);
  }
  const Keys checked = hash::checked_texts(to(at::kCPU));
  const hash::Text key = hash::text_at(hash::as_texts(checked), position);
  constexpr uint64_t kShownBytes = 60;
  std::string shown = "'";
  for (const uint8_t byte : std::span(key.bytes, std::min(key.size, kShownBytes))) {
    shown += byte >= ' ' && byte <= '~'
                 ? std::string(1, static_cast<char>(byte))
                 : c10::str("\\x", std::hex, std::setw(2), std::setfill('0'), int{byte});
  }
  return shown + (key.size > kShownBytes ? c10::str("'... (", key.size, " bytes)") : "'");
}

}  // namespace pinion
