#include "ops/shards/route.h"

#include <cstring>

#include "ops/embedding/vectors.h"
#include "ops/hash/texts.h"
#include "ops/memory/recycled.h"
#include "ops/shards/messages.h"

namespace pinion::shards {
namespace {

using embedding::PlainTensors;
using embedding::span_of;

// Counts the bytes, and writes them too if it has memory.
class Writer {
 public:
  explicit Writer(std::byte* memory) : memory_(memory) {}

  [[nodiscard]] int64_t size() const { return static_cast<int64_t>(size_); }

  void write(const void* from, size_t bytes) {
    if (std::byte* to = claim(bytes); to != nullptr && bytes > 0) {
      std::memcpy(to, from, bytes);
    }
  }

  void gather(const at::Tensor& items, std::span<const int64_t> order) {
    const size_t bytes = items.itemsize();
    std::byte* to = claim(order.size() * bytes);
    const auto* from = static_cast<const std::byte*>(items.const_data_ptr());
    const auto copy = [&](auto each) {
      for (size_t i = 0; to != nullptr && i < order.size(); ++i) {
        std::memcpy(to + (i * each), from + (order[i] * each), each);
      }
    };
    bytes == sizeof(int64_t) ? copy(std::integral_constant<size_t, sizeof(int64_t)>())
                             : copy(bytes);
  }

  void gather_texts(const Keys& keys, std::span<const int64_t> order) {
    const PinionHashText texts = hash::as_texts(keys);
    for (uint64_t end = 0; const int64_t position : order) {
      end += hash::text_at(texts, position).size;
      write(&end, sizeof(end));
    }
    for (const int64_t position : order) {
      const hash::Text text = hash::text_at(texts, position);
      write(text.bytes, text.size);
    }
  }

 private:
  std::byte* claim(size_t bytes) {
    const size_t start = std::exchange(size_, size_ + bytes);
    return memory_ == nullptr ? nullptr : memory_ + start;
  }

  std::byte* memory_;
  size_t size_ = 0;
};

void write_part(Writer& writer, const Input& input, const Plan& planned, int64_t rank,
                int64_t first_result) {
  const auto& [keys, all, starts, weights, occurrences, lengths] = planned.out;
  const std::span order = span_of(all).subspan(starts[rank], starts[rank + 1] - starts[rank]);
  Part part{.keys = std::ssize(order),
            .text_bytes = 0,
            .results = planned.asked.results[rank],
            .kind = {},
            .dtype = keys.items.scalar_type(),
            .origin = input.origin,
            .has_bags = planned.asked.sum_offsets.defined(),
            .has_weights = weights.defined(),
            .wants_rows = input.asks == Asks::kRows,
            .unused = {}};
  input.kind.copy(part.kind.data(), keys.count() > 0 ? part.kind.size() - 1 : 0);
  if (keys.text) {
    const PinionHashText texts = hash::as_texts(keys);
    for (const int64_t position : order) {
      part.text_bytes += static_cast<int64_t>(hash::text_at(texts, position).size);
    }
  }
  writer.write(&part, sizeof(part));
  keys.text ? writer.gather_texts(keys, order) : writer.gather(keys.items, order);
  if (const auto& numbers = part.has_bags ? lengths : occurrences; !numbers.empty()) {
    writer.write(numbers.data() + first_result, part.results * sizeof(uint32_t));
  }
  part.has_weights ? writer.gather(weights, order) : void();
}

bool have_same_bytes(const at::Tensor& one, const at::Tensor& other) {
  if (!one.defined() || !other.defined()) {
    return one.defined() == other.defined();
  }
  return one.dtype() == other.dtype() && one.numel() == other.numel() &&
         (one.numel() == 0 || std::memcmp(one.contiguous().const_data_ptr(),
                                          other.contiguous().const_data_ptr(), one.nbytes()) == 0);
}

}  // namespace

Route::Route(const Inputs& inputs, int64_t rank, int64_t ranks)
    : rank(rank),
      reply_bytes(ranks, kStatusBytes),
      inputs_{.each = inputs.each, .options = inputs.options, .layout = inputs.layout} {
  const PlainTensors plain;
  std::vector<Plan> planned;
  planned.reserve(inputs.each.size());
  for (const Input& input : inputs.each) {
    const int64_t row_bytes = input.width * static_cast<int64_t>(inputs.options.dtype().itemsize());
    const Asked& own =
        features.emplace_back(planned.emplace_back(plan(input, row_bytes, ranks)).asked);
    const int64_t each = (input.asks == Asks::kRows ? row_bytes : 0) +
                         (input.reports_found ? int64_t{sizeof(int32_t)} : 0);
    for (int64_t other = 0; other < ranks; ++other) {
      reply_bytes[other] += other == rank ? 0 : own.results[other] * each;
    }
  }
  const auto write_all = [&](std::byte* memory) {
    Writer writer(memory);
    std::vector<int64_t> first_results(planned.size());
    request_bytes.clear();
    for (int64_t other = 0; other < ranks; ++other) {
      const int64_t start = writer.size();
      writer.write(std::array<std::byte, kStatusBytes>().data(), kStatusBytes);
      for (size_t i = 0; i < planned.size(); ++i) {
        write_part(writer, inputs.each[i], planned[i], other, first_results[i]);
        first_results[i] += features[i].results[other];
      }
      request_bytes.push_back(writer.size() - start);
    }
    return writer.size();
  };
  requests = recycled_empty({write_all(nullptr)}, at::kByte);
  write_all(static_cast<std::byte*>(requests.mutable_data_ptr()));
}

bool Route::serves(const Inputs& call) const {
  const auto is_alike = [&](const Input& own, const Input& other) {
    const bool has_sums = features[&own - inputs_.each.data()].sum_offsets.defined();
    return own.kind == other.kind && own.origin == other.origin &&
           have_same_bytes(own.ids.keys.items, other.ids.keys.items) &&
           have_same_bytes(own.ids.keys.text.value_or(at::Tensor()),
                           other.ids.keys.text.value_or(at::Tensor())) &&
           have_same_bytes(own.ids.valid, other.ids.valid) &&
           (!has_sums || (!other.bags.learns_weights() &&
                          have_same_bytes(own.bags.offsets, other.bags.offsets) &&
                          have_same_bytes(own.bags.weights, other.bags.weights)));
  };
  return call.layout == inputs_.layout && call.options.device() == inputs_.options.device() &&
         std::ranges::equal(inputs_.each, call.each, is_alike);
}

}  // namespace pinion::shards
