#include <ATen/ops/tensor.h>
#include <pinion/neighbor_sampler.h>

#include <iostream>

int main() {
  const auto ids = [](std::initializer_list<int64_t> list) { return at::tensor(list); };
  const pinion::Edges edges{
      .sources = ids({70, 80}), .targets = ids({10, 10}), .time = ids({1, 9})};
  pinion::NeighborSampler sampler({edges}, {.num_neighbors = {15, 10}});
  sampler.add_edges({.sources = ids({90}), .targets = ids({70}), .time = ids({2})});

  const pinion::Subgraph found = sampler.sample(ids({10}), /*seed=*/0, "", /*time=*/ids({5}));
  const at::Tensor nodes = found.nodes.at("").keys.items;
  std::cout << at::IntArrayRef(nodes.const_data_ptr<int64_t>(), nodes.numel())
            << '\n';  // [10, 70, 90]
}
