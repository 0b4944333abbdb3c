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
  const int64_t count = c10::multiply_integers(shape);
  const Bags bags = make_bags(input, c10::fromIntArrayRefSlow(shape), weight);
  check_offsets(bags, count);
  return bags.count(count);
}

at::Tensor pool_received(const at::Tensor& received, const at::Tensor& picks,
                         const std::optional<BagInput>& input) {
  const Bags bags = input ? make_bags(*input, picks.sym_sizes(), received) : Bags();
  return pool_with_gradient(received, picks.view(-1), bags, false);
}

}  // namespace pinion::embedding
