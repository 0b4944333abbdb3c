// Graph::sample(): from keys to backend/graph's numbers, and back.
#include <algorithm>
#include <stdexcept>

#include "backend/torch/threads.h"
#include "ops/graph/graph.h"
#include "ops/graph/node_ids.h"
#include "ops/memory/recycled.h"

namespace pinion::graph {
namespace {

at::Tensor as_int64(std::span<const uint32_t> numbers) {
  at::Tensor result = recycled_empty({std::ssize(numbers)}, at::kLong);
  widen_numbers(numbers, result.mutable_data_ptr<int64_t>());
  return result;
}

Graph::SampledEdges as_tensors(const Sample::Edges& edges) {
  const auto count = static_cast<int64_t>(edges.ids.size());
  const at::Tensor ends = recycled_empty({2, count}, at::kLong);
  widen_numbers(edges.sources, ends.mutable_data_ptr<int64_t>());
  widen_numbers(edges.targets, ends.mutable_data_ptr<int64_t>() + count);
  return {ends, as_int64(edges.ids), edges.counts};
}

void check_seeds(const Graph::Seeds& seeds, bool timed) {
  const auto& [type, keys, times] = seeds;
  const int64_t count = check_ids(keys, "the seeds");
  TORCH_CHECK_VALUE(times.has_value() == timed,
                    timed ? "the graph has times, so each seed needs a time"
                          : "the seeds have times, but the graph has no edge_time or node_time");
  const int64_t length = times ? check_column(*times, "time") : count;
  TORCH_CHECK_VALUE(length == count, "time must have the length of the seeds, ", count, ", not ",
                    length);
}

std::vector<int64_t> limits_of(const std::vector<Graph::Seeds>& seeds,
                               const TimestampEncoding& encoding, bool strict,
                               const Graph::MaybeColumn& window) {
  std::vector<int64_t> limits;
  for (const auto& [type, keys, times] : seeds) {
    if (times) {
      const at::Tensor own = encoding.limits_for(*times, strict, window);
      limits.insert(limits.end(), own.const_data_ptr<int64_t>(),
                    own.const_data_ptr<int64_t>() + own.numel());
    }
  }
  return limits;
}

}  // namespace

// Borrows an idle Sample to reuse its memory, as page faults would cost more than sampling.
class Graph::Workspace {
 public:
  explicit Workspace(std::list<Sample>& idle) : idle_(idle) {
    if (const std::scoped_lock lock(fork_safe_mutex()); !idle.empty()) {
      own_.splice(own_.end(), idle, idle.begin());
    }
    own_.resize(1);
  }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() {
    const std::scoped_lock lock(fork_safe_mutex());
    idle_.splice(idle_.begin(), own_);
  }

  Sample& sample() { return own_.front(); }

 private:
  std::list<Sample>& idle_;
  std::list<Sample> own_;
};

Exclusions Graph::exclusions_of(size_t type, const std::vector<Excluded>& excluded) const {
  std::vector<Exclusions::Pair> pairs;
  for (const Excluded& each : excluded) {
    if (each.type != type) {
      continue;
    }
    const at::Tensor sources = find_seeds(each.sources, nodes_[types_[type].source]).nodes;
    const at::Tensor targets = find_seeds(each.targets, nodes_[types_[type].target]).nodes;
    TORCH_CHECK_VALUE(sources.numel() == targets.numel(), "the excluded ends differ in number");
    const auto* target = targets.const_data_ptr<int64_t>();
    for (const int64_t source : std::span(sources.const_data_ptr<int64_t>(), sources.numel())) {
      if (source >= 0 && *target >= 0) {
        pairs.emplace_back(*target, source);
      }
      ++target;
    }
  }
  return Exclusions(pairs);
}

Graph::Sampled Graph::sample(const std::vector<Seeds>& seeds, const std::vector<Counts>& fanouts,
                             const std::vector<uint64_t>& draws, const Options& options) {
  const auto guard = lock_->read_guard(false);
  const bool timed = std::ranges::any_of(edges_, &Adjacency::timed);
  Rules rules = options.rules;
  rules.disjoint |= timed;
  if (options.time_window) {
    check_window(*options.time_window);
  }
  std::vector<FoundSeeds> found;
  std::vector<uint64_t> known;
  for (const hash::TypedTable& nodes : nodes_) {
    found.push_back({.keys = nodes.table.keys(0), .kind = nodes.kind, .nodes = {}});
    known.push_back(nodes.table.header().rows);
  }
  for (const Seeds& each : seeds) {
    check_seeds(each, timed);
    found.at(each.type) = find_seeds(each.ids, nodes_.at(each.type));
  }
  const size_t hops = fanouts.empty() ? 0 : fanouts[0].size();
  std::vector<std::vector<int64_t>> limits(edges_.size());
  std::vector<std::vector<int64_t>> floors(edges_.size());
  std::vector<Relation> relations;
  for (size_t type = 0; type < edges_.size(); ++type) {
    TORCH_CHECK_VALUE(fanouts.at(type).size() == hops,
                      "num_neighbors must have as many hops for every edge type");
    TORCH_CHECK_VALUE(std::ranges::all_of(fanouts[type], [](int64_t count) { return count >= -1; }),
                      "num_neighbors must be counts, or -1 for all");
    if (edges_[type].timed && edges_[type].edges > 0) {
      limits[type] = limits_of(seeds, encodings_[type], options.strictly_before, std::nullopt);
      if (options.time_window) {
        floors[type] = limits_of(seeds, encodings_[type], /*strict=*/true, options.time_window);
      }
    }
    relations.push_back({.edges = &edges_[type],
                         .source_type = types_[type].source,
                         .target_type = types_[type].target,
                         .fanouts = fanouts[type],
                         .seed = draws.at(type),
                         .limits = limits[type],
                         .floors = floors[type],
                         .excluded = exclusions_of(type, options.excluded)});
  }

  Workspace workspace(idle_);
  Sample& sample = workspace.sample();
  try {
    sample.start(known, rules);
    for (const Seeds& each : seeds) {
      const at::Tensor& nodes = found[each.type].nodes;
      sample.add_seeds(each.type, std::span(nodes.const_data_ptr<int64_t>(), nodes.numel()));
    }
    sample.run(relations, hops, torch_threads());
  } catch (const std::length_error& error) {
    TORCH_CHECK_VALUE(false, error.what());
  }

  Sampled result;
  for (size_t type = 0; type < nodes_.size(); ++type) {
    const auto& [set, counts] = sample.nodes(type);
    const Keys keys =
        keys_after(found[type].keys, set.nodes().subspan(counts[0]), nodes_[type].table);
    result.nodes.push_back(
        {.nodes = {.keys = keys, .kind = found[type].kind},
         .batch = rules.disjoint ? MaybeTensor(as_int64(set.origins())) : std::nullopt,
         .counts = counts});
  }
  for (size_t type = 0; type < edges_.size(); ++type) {
    result.edges.push_back(as_tensors(sample.edges(type)));
  }
  return result;
}

}  // namespace pinion::graph
