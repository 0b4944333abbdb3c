#include "ops/shards/plan.h"

#include <ATen/ops/full.h>

#include <bit>
#include <numeric>
#include <optional>
#include <ranges>

#include "ops/embedding/vectors.h"
#include "ops/hash/owners.h"
#include "ops/hash/relabel.h"
#include "ops/hash/texts.h"

namespace pinion::shards {
namespace {

using embedding::Bags;
using embedding::empty_vector;
using embedding::span_of;

int64_t bytes_of(const Keys& keys) {
  return static_cast<int64_t>(keys.items.nbytes()) +
         (keys.text && keys.count() > 0 ? span_of(keys.items).back() : 0);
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

// Asks for a row for each key. The picks are the keys' places.
Plan each_key(const Keys& keys, const at::Tensor& owners, int64_t ranks) {
  Plan plan{{keys}, {owners, {}, std::vector<int64_t>(ranks)}};
  group_by_owner(plan.out, span_of(owners), ranks);
  std::adjacent_difference(plan.out.starts.begin() + 1, plan.out.starts.end(),
                           plan.asked.results.begin());
  return plan;
}

Plan distinct_rows(const Input& input, const hash::Relabelled& ids, const at::Tensor& owners,
                   int64_t ranks) {
  Plan plan = each_key(ids.distinct, owners, ranks);
  const std::span places = span_of(owners);
  for (int64_t& number : span_of(plan.asked.picks = ids.rows)) {
    number = places[number];
  }
  if (input.counts_occurrences) {
    plan.out.occurrences.resize(places.size());
    for (const int64_t pick : span_of(ids.rows)) {
      ++plan.out.occurrences[pick];
    }
  }
  return plan;
}

Plan partial_sums(const Keys& keys, const Bags& bags, const at::Tensor& owners, int64_t ranks) {
  Plan plan{{.keys = keys, .weights = bags.weights},
            {{}, empty_vector(bags.offsets.numel()), std::vector<int64_t>(ranks)}};
  auto& [picks, sum_offsets, results] = plan.asked;
  const std::vector sums =
      split_bags(plan.out, span_of(owners), span_of(bags.offsets), span_of(sum_offsets), ranks);
  for (const PartialSum& sum : sums) {
    ++results[sum.owner];
  }
  std::vector<int64_t> next(ranks);
  std::exclusive_scan(results.begin(), results.end(), next.begin(), int64_t{0});
  picks = empty_vector(std::ssize(sums));
  plan.out.lengths.resize(sums.size());
  for (int64_t* pick = span_of(picks).data(); const auto [owner, length] : sums) {
    plan.out.lengths[*pick++ = next[owner]++] = length;
  }
  return plan;
}

// A row comes, and its gradient goes.
int64_t bytes_of(const Plan& sums, int64_t row_bytes) {
  const at::Tensor& weights = sums.out.weights;
  return bytes_of(sums.out.keys) + static_cast<int64_t>(weights.defined() ? weights.nbytes() : 0) +
         (sums.asked.picks.numel() * (int64_t{sizeof(uint32_t)} + (2 * row_bytes)));
}

// Far cheaper than counting them, but it may miss some.
bool has_more_distinct(const at::Tensor& integers, int64_t least) {
  if (least >= integers.numel()) {
    return false;
  }
  const at::Tensor words = integers.to(at::kLong);
  std::vector<uint8_t> seen(std::bit_ceil(static_cast<uint64_t>(4 * least) + 1));
  for (const uint64_t word : std::span(words.const_data_ptr<int64_t>(), words.numel())) {
    least -= 1 - std::exchange(seen[embedding::mix64(word) & (seen.size() - 1)], 1);
    if (least < 0) {
      return true;
    }
  }
  return false;
}

bool has_long_bag(const Bags& bags) {
  const auto is_long = [](int64_t start, int64_t end) { return end - start > 1; };
  return bags.offsets.defined() &&
         std::ranges::adjacent_find(span_of(bags.offsets), is_long) != span_of(bags.offsets).end();
}

Plan without_nulls(const Input& input, const Keys& keys, const Bags& bags, int64_t row_bytes,
                   int64_t ranks) {
  if (input.asks == Asks::kEach) {
    return each_key(keys, hash::owners(keys, input.kind, ranks), ranks);
  }
  const bool may_sum = !bags.learns_weights() && has_long_bag(bags);
  std::optional<Plan> sums;
  if (may_sum && !keys.text && c10::isIntegralType(keys.items.scalar_type(), true)) {
    sums = partial_sums(keys, bags, hash::owners(keys, input.kind, ranks), ranks);
    const int64_t each = static_cast<int64_t>(keys.items.itemsize()) + (2 * row_bytes);
    if (has_more_distinct(keys.items, bytes_of(*sums, row_bytes) / each)) {
      return *std::move(sums);
    }
  }
  const hash::Relabelled ids = hash::relabel(keys);
  const at::Tensor owners = hash::owners(ids.distinct, input.kind, ranks);
  if (may_sum && !sums) {
    sums = partial_sums(keys, bags, owners.take(ids.rows), ranks);
  }
  if (sums && bytes_of(*sums, row_bytes) <
                  bytes_of(ids.distinct) + (2 * row_bytes * ids.distinct.count())) {
    return *std::move(sums);
  }
  return distinct_rows(input, ids, owners, ranks);
}

}  // namespace

Plan plan(const Input& input, int64_t row_bytes, int64_t ranks) {
  const Keys keys = input.ids.keys.text ? hash::checked_texts(input.ids.keys) : input.ids.keys;
  if (!input.ids.valid.defined()) {
    return without_nulls(input, keys, input.bags, row_bytes, ranks);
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
  Plan planned = without_nulls(input, keys.take(present), bags, row_bytes, ranks);
  if (Asked& own = planned.asked; !own.sum_offsets.defined()) {
    own.picks = at::full({keys.count()}, -1, at::kLong).index_copy_(0, present, own.picks);
  }
  return planned;
}

}  // namespace pinion::shards
