#include "ops/graph/sampling.h"

#include <pinion/threads.hpp>

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "backend/hash/layout.h"
#include "backend/torch/threads.h"

namespace pinion {
namespace {

constexpr uint64_t kNodesPerThread = 4096;
constexpr int64_t kLongestSearch = 128;
constexpr size_t kPrefetchDistance = 16;

// A counter through the table's hash, twice: each node can have a sequence of its own at no cost.
class Draws {
 public:
  Draws(uint64_t seed, uint64_t position) : seed_(mix(position, seed)) {}

  int64_t below(int64_t bound) {
    return static_cast<int64_t>(hash::multiply_high(mix(++count_, seed_), bound));
  }

 private:
  static uint64_t mix(uint64_t number, uint64_t seed) {
    return hash::hash_key(hash::hash_key(number, seed), seed);
  }

  uint64_t seed_;
  uint64_t count_ = 0;
};

// Fills `picks` with distinct numbers from `first` up to `first + degree`, each set as likely.
void choose(std::span<int64_t> picks, int64_t first, int64_t degree, Draws draws) {
  const auto count = static_cast<int64_t>(picks.size());
  if (count == degree) {
    std::iota(picks.begin(), picks.end(), first);
  } else if (count <= kLongestSearch) {  // Floyd's method, whose time does not grow with the degree
    for (int64_t taken = 0; taken < count; ++taken) {
      const int64_t last = degree - count + taken;
      const int64_t pick = first + draws.below(last + 1);
      const auto earlier = picks.first(taken);
      picks[taken] = std::ranges::find(earlier, pick) == earlier.end() ? pick : first + last;
    }
  } else {
    for (int64_t edge = 0, taken = 0; taken < count; ++edge) {
      if (draws.below(degree - edge) < count - taken) {
        picks[taken++] = first + edge;
      }
    }
  }
}

std::span<const int64_t> elements(const at::Tensor& vector) {
  TORCH_CHECK_VALUE(vector.is_cpu() && vector.dim() == 1 && vector.is_contiguous(),
                    "sample_edges: expected a contiguous vector on the CPU");
  return {vector.const_data_ptr<int64_t>(), static_cast<size_t>(vector.numel())};
}

}  // namespace

std::tuple<at::Tensor, at::Tensor> sample_edges(const at::Tensor& starts, const at::Tensor& nodes,
                                                int64_t fanout, uint64_t seed) {
  const std::span start = elements(starts);
  const std::span node = elements(nodes);
  struct Span {
    int64_t first;
    int64_t degree;
    int64_t offset;  // in the results
  };
  std::vector<Span> spans(node.size() + 1);
  for (size_t i = 0; i < node.size(); ++i) {
    TORCH_CHECK_INDEX(node[i] >= -1 && node[i] < std::ssize(start) - 1,
                      "sample_edges: there is no node ", node[i]);
    if (i + kPrefetchDistance < node.size() && node[i + kPrefetchDistance] >= 0) {
      __builtin_prefetch(start.data() + node[i + kPrefetchDistance]);
    }
    Span& span = spans[i];
    if (node[i] >= 0) {
      span.first = start[node[i]];
      span.degree = start[node[i] + 1] - span.first;
      TORCH_CHECK_VALUE(span.degree >= 0, "sample_edges: the starts must not decrease");
    }
    spans[i + 1].offset = span.offset + (fanout < 0 ? span.degree : std::min(span.degree, fanout));
  }

  const at::Tensor edges = nodes.new_empty({spans.back().offset});
  const at::Tensor owners = nodes.new_empty({spans.back().offset});
  const std::span edge(edges.mutable_data_ptr<int64_t>(), edges.numel());
  const std::span owner(owners.mutable_data_ptr<int64_t>(), owners.numel());
  Partition(torch_threads(), node.size(), kNodesPerThread)
      .run([&](int32_t /*part*/, uint64_t begin, uint64_t end) {
        for (uint64_t i = begin; i < end; ++i) {
          const auto [first, degree, offset] = spans[i];
          const int64_t count = spans[i + 1].offset - offset;
          choose(edge.subspan(offset, count), first, degree, Draws(seed, i));
          std::ranges::fill(owner.subspan(offset, count), static_cast<int64_t>(i));
        }
      });
  return {edges, owners};
}

}  // namespace pinion
