#include "ops/embedding/shards.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <numeric>

#include "ops/embedding/autograd.h"
#include "ops/embedding/vectors.h"
#include "ops/hash/owners.h"
#include "ops/hash/relabel.h"

namespace pinion::embedding {

Routed route(const hash::Query& ids, const std::string& kind, int64_t ranks) {
  if (ids.valid.defined()) {
    const at::Tensor present = ids.valid.nonzero().view(-1);
    Routed routed = route({.keys = ids.keys.take(present), .valid = {}}, kind, ranks);
    routed.picks =
        at::full({ids.keys.count()}, -1, at::kLong).index_copy_(0, present, routed.picks);
    return routed;
  }
  const auto [distinct, picks] = hash::relabel(ids.keys);
  const at::Tensor places = hash::owners(distinct, kind, ranks);
  std::vector<int64_t> counts(ranks);
  for (const int64_t owner : span_of(places)) {
    ++counts[owner];
  }
  std::vector<int64_t> next(ranks);
  std::exclusive_scan(counts.begin(), counts.end(), next.begin(), int64_t{0});
  const at::Tensor order = at::empty(places.sizes(), at::kLong);
  const std::span ordered = span_of(order);
  for (int64_t id = 0; int64_t& place : span_of(places)) {
    place = next[place]++;
    ordered[place] = id++;
  }
  const at::Tensor occurrences = at::zeros(places.sizes(), at::kLong);
  const std::span place_of = span_of(places);
  const std::span count_at = span_of(occurrences);
  for (int64_t& pick : span_of(picks)) {
    pick = place_of[pick];
    ++count_at[pick];
  }
  return {distinct.take(order), counts, picks, occurrences};
}

int64_t check_bags(const BagInput& input, const std::vector<int64_t>& shape,
                   const at::Tensor& weight) {
  return checked_bags(input, shape, weight).offsets.numel() - 1;
}

at::Tensor pool_received(const at::Tensor& received, const at::Tensor& picks,
                         const std::optional<BagInput>& input) {
  const Bags bags = input ? checked_bags(*input, picks.sizes(), received) : Bags();
  const at::Tensor rows = picks.view(-1);
  const Bags own = bags.learns_weights() ? Bags() : bags;
  const at::Tensor out =
      with_gradient(pool(received, rows, own),
                    {{.values = received, .rows = rows, .bags = own, .moment = Moment()}});
  return bags.learns_weights() ? weighted_sums(out, bags) : out;
}

}  // namespace pinion::embedding
