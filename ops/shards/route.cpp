#include "ops/shards/route.h"

#include <ATen/ops/full.h>

#include <cstring>
#include <numeric>
#include <ranges>

#include "ops/embedding/vectors.h"
#include "ops/hash/owners.h"
#include "ops/hash/relabel.h"
#include "ops/hash/texts.h"
#include "ops/memory/recycled.h"
#include "ops/shards/messages.h"

namespace pinion::shards {
namespace {

using embedding::Bags;
using embedding::empty_vector;
using embedding::PlainTensors;
using embedding::span_of;

// One feature's share of the requests. Each of its arrays is grouped by rank.
struct Outgoing {
  Keys keys;
  at::Tensor order{};             // positions in `keys` and `weights`
  std::vector<int64_t> starts{};  // of each rank in `order`, and the end
  at::Tensor weights{};
  std::vector<uint32_t> occurrences{};
  std::vector<uint32_t> lengths{};  // of the bags
};

int64_t text_bytes(const Keys& keys) {
  return keys.text && keys.count() > 0 ? span_of(keys.items).back() : 0;
}

// Sets `starts`, and makes room in `order`. Returns the place of each rank's first key there.
std::vector<int64_t> count_owners(Outgoing& out, std::span<const int64_t> owners, int64_t ranks) {
  constexpr size_t kLanes = 4;  // so that an increment need not wait for the last one
  std::vector<int64_t> lanes(kLanes * ranks);
  for (size_t i = 0; i < owners.size(); ++i) {
    ++lanes[(owners[i] * kLanes) + (i % kLanes)];
  }
  out.starts.assign(1, 0);
  for (auto own = lanes.begin(); own != lanes.end(); own += kLanes) {
    out.starts.push_back(std::accumulate(own, own + kLanes, out.starts.back()));
  }
  out.order = empty_vector(std::ssize(owners));
  return out.starts;
}

// Each owner becomes its key's place in `order`.
void group_by_owner(Outgoing& out, std::span<int64_t> owners, int64_t ranks) {
  std::vector<int64_t> next = count_owners(out, owners, ranks);
  const std::span order = span_of(out.order);
  for (int64_t key = 0; int64_t& owner : owners) {
    owner = next[owner]++;
    order[owner] = key++;
  }
}

// The ids of one bag that one rank owns.
struct PartialSum {
  uint32_t owner;
  uint32_t length;
};

// Groups the ids by owner, and sets `ends` to cut the result into bags.
std::vector<PartialSum> split_bags(Outgoing& out, std::span<const int64_t> owners,
                                   std::span<const int64_t> offsets, std::span<int64_t> ends,
                                   int64_t ranks) {
  std::vector<int64_t> next = count_owners(out, owners, ranks);
  std::vector<int64_t> counted = next;
  const std::span order = span_of(out.order);
  std::vector<PartialSum> sums;
  sums.reserve(std::min(owners.size(), offsets.size() * ranks));
  const auto end_sum = [&](int64_t owner) {
    if (const int64_t length = next[owner] - std::exchange(counted[owner], next[owner]);
        length > 0) {
      sums.push_back({static_cast<uint32_t>(owner), static_cast<uint32_t>(length)});
    }
  };
  ends[0] = 0;
  for (size_t bag = 0; bag + 1 < offsets.size(); ++bag) {
    const std::span own = owners.subspan(offsets[bag], offsets[bag + 1] - offsets[bag]);
    for (int64_t position = offsets[bag]; const int64_t owner : own) {
      order[next[owner]++] = position++;
    }
    ranks <= std::ssize(own)
        ? void(std::ranges::for_each(std::views::iota(0, static_cast<int>(ranks)), end_sum))
        : void(std::ranges::for_each(own, end_sum));
    ends[bag + 1] = std::ssize(sums);
  }
  return sums;
}

// Plans one feature without nulls.
class Planner {
 public:
  Planner(const Input& input, Keys keys, Bags bags, int64_t row_bytes, int64_t ranks)
      : input_(input), bags_(std::move(bags)), ranks_(ranks), out{std::move(keys)} {
    if (input.asks == Asks::kEach) {
      const at::Tensor places = hash::owners(out.keys, input.kind, ranks);
      group_by_owner(out, span_of(places), ranks);
      note_rows(places);
      return;
    }
    const auto [distinct, numbers] = hash::relabel(out.keys);
    const at::Tensor owners = hash::owners(distinct, input.kind, ranks);
    if (!bags_.offsets.defined() || bags_.learns_weights() ||
        !try_sums(distinct, span_of(numbers), span_of(owners), row_bytes)) {
      ask_for_rows(distinct, numbers, span_of(owners));
    }
  }

 private:
  void note_rows(const at::Tensor& picks) {
    feature.picks = picks;
    feature.results.resize(ranks_);
    std::adjacent_difference(out.starts.begin() + 1, out.starts.end(), feature.results.begin());
  }

  void ask_for_rows(const Keys& distinct, const at::Tensor& numbers, std::span<int64_t> owners) {
    out.keys = distinct;
    group_by_owner(out, owners, ranks_);
    for (int64_t& number : span_of(numbers)) {
      number = owners[number];
    }
    if (input_.counts_occurrences) {
      out.occurrences.resize(owners.size());
      for (const int64_t pick : span_of(numbers)) {
        ++out.occurrences[pick];
      }
    }
    note_rows(numbers);
  }

  bool try_sums(const Keys& distinct, std::span<const int64_t> numbers,
                std::span<const int64_t> distinct_owners, int64_t row_bytes) {
    const at::Tensor own = empty_vector(std::ssize(numbers));
    const std::span owners = span_of(own);
    std::ranges::transform(numbers, owners.begin(),
                           [&](int64_t id) { return distinct_owners[id]; });
    const at::Tensor ends = empty_vector(bags_.offsets.numel());
    const std::vector sums = split_bags(out, owners, span_of(bags_.offsets), span_of(ends), ranks_);
    const int64_t total = std::ssize(sums);
    const auto bytes = [&](const Keys& keys, int64_t rows) {  // a row comes, and its gradient goes
      return static_cast<int64_t>(keys.items.nbytes()) + text_bytes(keys) + (2 * rows * row_bytes);
    };
    const size_t extra =
        (total * sizeof(uint32_t)) + (bags_.weights.defined() ? bags_.weights.nbytes() : 0);
    if (bytes(out.keys, total) + static_cast<int64_t>(extra) >= bytes(distinct, distinct.count())) {
      return false;
    }
    feature = {empty_vector(total), ends, std::vector<int64_t>(ranks_)};
    for (const PartialSum& sum : sums) {
      ++feature.results[sum.owner];
    }
    std::vector<int64_t> next(ranks_);
    std::exclusive_scan(feature.results.begin(), feature.results.end(), next.begin(), int64_t{0});
    out.lengths.resize(total);
    for (int64_t* pick = span_of(feature.picks).data(); const auto [owner, length] : sums) {
      out.lengths[*pick++ = next[owner]++] = length;
    }
    out.weights = bags_.weights;
    return true;
  }

  const Input& input_;
  const Bags bags_;
  const int64_t ranks_;

 public:
  Outgoing out;
  Route::Feature feature;
};

Planner plan(const Input& input, int64_t row_bytes, int64_t ranks) {
  const Keys keys = input.ids.keys.text ? hash::checked_texts(input.ids.keys) : input.ids.keys;
  if (!input.ids.valid.defined()) {
    return {input, keys, input.bags, row_bytes, ranks};
  }
  const at::Tensor present = input.ids.valid.nonzero().view(-1);
  Bags bags = input.bags;
  if (bags.offsets.defined()) {
    const std::span kept = span_of(present);
    bags.offsets = bags.offsets.clone();
    for (int64_t& offset : span_of(bags.offsets)) {
      offset = std::ranges::lower_bound(kept, offset) - kept.begin();
    }
    if (bags.weights.defined() && !bags.learns_weights()) {
      bags.weights = bags.weights.take(present);
    }
  }
  Planner planned(input, keys.take(present), bags, row_bytes, ranks);
  if (Route::Feature& own = planned.feature; !own.sum_offsets.defined()) {
    own.picks = at::full({keys.count()}, -1, at::kLong).index_copy_(0, present, own.picks);
  }
  return planned;
}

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

void write_part(Writer& writer, const Input& input, const Planner& planned, int64_t rank,
                int64_t first_result) {
  const auto& [keys, all, starts, weights, occurrences, lengths] = planned.out;
  const std::span order = span_of(all).subspan(starts[rank], starts[rank + 1] - starts[rank]);
  Part part{.keys = std::ssize(order),
            .text_bytes = 0,
            .results = planned.feature.results[rank],
            .kind = {},
            .dtype = keys.items.scalar_type(),
            .origin = input.origin,
            .has_bags = planned.feature.sum_offsets.defined(),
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
  std::vector<Planner> planned;
  planned.reserve(inputs.each.size());
  for (const Input& input : inputs.each) {
    const int64_t row_bytes = input.width * static_cast<int64_t>(inputs.options.dtype().itemsize());
    const Feature& own =
        features.emplace_back(planned.emplace_back(plan(input, row_bytes, ranks)).feature);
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
