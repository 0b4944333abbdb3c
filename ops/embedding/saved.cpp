#include "ops/embedding/saved.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <cstring>

#include "ops/aten/rows.h"
#include "ops/hash/texts.h"

namespace pinion::embedding {
namespace {

at::Tensor text_or_empty(const Keys& keys) {
  return keys.text ? *keys.text : at::empty({0}, at::kByte);
}

class EntryReader {
 public:
  explicit EntryReader(const Entries& entries) : entries_(entries) {}

  [[nodiscard]] bool has(const std::string& name) const {
    return std::ranges::count(entries_, name, &Entries::value_type::first) > 0;
  }

  // A contiguous vector or scalar on the CPU.
  [[nodiscard]] at::Tensor get(const std::string& name, std::optional<at::ScalarType> dtype,
                               int64_t dimensions = 1) const {
    TORCH_CHECK_VALUE(has(name), "the entry '", name, "' is missing");
    const at::Tensor& tensor =
        std::ranges::find(entries_, name, &Entries::value_type::first)->second;
    TORCH_CHECK_VALUE(
        tensor.dim() == dimensions && tensor.layout() == at::kStrided && !tensor.is_meta(), "'",
        name, "' must be a ", dimensions == 0 ? "scalar" : "vector",
        " with data, not a tensor of shape ", tensor.sizes(), " on ", tensor.device());
    TORCH_CHECK_VALUE(!dtype || tensor.scalar_type() == *dtype, "'", name, "' must be ", *dtype,
                      ", not ", tensor.scalar_type(), ". Convert and average only 'weight'");
    return tensor.detach().cpu().contiguous();
  }

  [[nodiscard]] Keys keys(const std::string& name, const std::string& text_name,
                          const std::string& kind) const {
    const at::Tensor items =
        get(name, kind == hash::kNumberKind ? std::nullopt : std::optional(at::kLong));
    const at::Tensor text = get(text_name, at::kByte);
    const bool has_text = hash::is_text_kind(kind);
    const int64_t used = has_text && items.numel() > 0 ? span_of(items).back() : 0;
    TORCH_CHECK_VALUE(used == text.numel(), "'", name, "' accounts for ", used, " bytes, but '",
                      text_name, "' has ", text.numel());
    Keys result = has_text ? hash::checked_texts({items, text}) : Keys(items);
    hash::check_kind(result, kind);
    return result;
  }

  [[nodiscard]] at::Tensor counts(const std::string& name, int64_t size, int64_t least,
                                  int64_t most) const {
    at::Tensor counts = get(name, at::kLong);
    TORCH_CHECK_VALUE(counts.numel() == size && counts.clamp(least, most).equal(counts), "'", name,
                      "' must have ", size, " numbers from ", least, " to ", most);
    return counts;
  }

 private:
  const Entries& entries_;
};

Keys joined(const Keys& first, const Keys& second) {
  if (second.count() == 0) {
    return first;
  }
  TORCH_CHECK_VALUE(first.items.dtype() == second.items.dtype(),
                    "'keys' and 'waiting_keys' have different dtypes");
  if (!first.text) {
    return at::cat({as_bits(first.items), as_bits(second.items)}).view(first.items.scalar_type());
  }
  return {at::cat({first.items, second.items.add(first.text->numel())}),
          at::cat({*first.text, text_or_empty(second)})};
}

}  // namespace

Entries entries_of(const at::Tensor& weight, const Keys& keys, const std::string& kind) {
  const at::Tensor kind_bytes = at::empty({std::ssize(kind)}, at::kByte);
  std::memcpy(kind_bytes.mutable_data_ptr(), kind.data(), kind.size());
  return {{"weight", weight},
          {"keys", keys.items},
          {"key_text", text_or_empty(keys)},
          {"key_kind", kind_bytes}};
}

Entries entries_of(const at::Tensor& weight, const Index& index, std::optional<int64_t> seed) {
  const auto [keys, waiting] = index.keys();
  Entries entries =
      entries_of(weight.detach(), keys.text || weight.is_meta() ? keys : keys.to(weight.device()),
                 index.table().kind);
  if (seed) {
    const at::Tensor ages = at::empty({keys.count()}, at::kLong);
    const at::Tensor counts = at::empty({waiting.count()}, at::kLong);
    index.roster().ages(span_of(ages).data());
    index.roster().waiting_counts(span_of(counts).data());
    entries.insert(entries.end(), {{"seed", at::scalar_tensor(*seed, at::kLong)},
                                   {"ages", ages},
                                   {"waiting_keys", waiting.items.cpu()},
                                   {"waiting_text", text_or_empty(waiting)},
                                   {"waiting_counts", counts}});
  }
  return entries;
}

Restored restore(const Entries& entries, int64_t width, const Limits& limits, at::Device device) {
  const EntryReader reader(entries);
  const at::Tensor kind_bytes = reader.get("key_kind", at::kByte);
  const std::string kind(static_cast<const char*>(kind_bytes.const_data_ptr()), kind_bytes.numel());
  TORCH_CHECK_VALUE(hash::is_kind(kind), "'key_kind' is an unknown kind of key");
  const Keys keys = reader.keys("keys", "key_text", kind);
  const int64_t rows = keys.count();
  const at::Tensor& weight = entries.front().second;
  TORCH_CHECK_VALUE(weight.sizes() == at::IntArrayRef({rows, width}), rows, " keys and rows of ",
                    width, " do not fit a weight of shape ", weight.sizes());
  TORCH_CHECK_VALUE(rows <= limits.max_rows.value_or(kMaxRows), "its ", rows,
                    " rows are more than max_rows=", limits.max_rows.value_or(kMaxRows));
  const auto seed = reader.has("seed")
                        ? std::optional(reader.get("seed", at::kLong, 0).item<int64_t>())
                        : std::nullopt;
  if (!reader.has("ages")) {
    return {.index = {keys, kind, Roster(limits, rows), device}, .seed = seed};
  }
  const at::Tensor ages = reader.counts("ages", rows, 0, INT64_MAX / 2);
  const Keys waiting = reader.keys("waiting_keys", "waiting_text", kind);
  const at::Tensor counts = reader.counts("waiting_counts", waiting.count(), 1, kMaxRows);
  // With other limits than it was saved with, the least recently seen may have no place.
  const int64_t places = limits.min_count > 1 ? limits.max_rows.value_or(kMaxRows) : 0;
  const at::Tensor kept =
      at::arange(std::max<int64_t>(waiting.count() - places, 0), waiting.count());
  const at::Tensor kept_counts = counts.take(kept);
  return {.index = {joined(keys, waiting.take(kept)), kind,
                    Roster(limits, rows, span_of(ages), span_of(kept_counts)), device},
          .seed = seed};
}

}  // namespace pinion::embedding
