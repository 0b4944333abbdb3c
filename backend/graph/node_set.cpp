#include "backend/graph/node_set.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "backend/hash/layout.h"

namespace pinion::graph {
namespace {

constexpr uint64_t kNodesAhead = 32;

}  // namespace

void NodeSet::reset(uint64_t known, bool disjoint) {
  known_ = known;
  disjoint_ = disjoint;
  size_ = 0;
  direct_ = false;
  slots_.resize(0);
}

void NodeSet::add_seed(uint32_t node, uint32_t origin) {
  nodes_.resize(size_ + 1);
  origins_.resize(size_ + 1);
  nodes_[size_] = node;
  origins_[size_++] = origin;
}

NodeSet::Slot* NodeSet::home(uint32_t node, uint32_t origin) const {
  const uint64_t hash = hash::hash_key((uint64_t{origin} << 32U) | node, 0);
  return slots_.begin() + hash::multiply_high(hash, slots_.size());
}

// The node's slot, or the empty one where it belongs.
NodeSet::Slot& NodeSet::slot(uint32_t node, uint32_t origin) const {
  Slot* at = home(node, origin);
  while (at->node != kNoNode &&
         (at->node != node || (disjoint_ && origins_[at->position] != origin))) {
    at = at + 1 == slots_.end() ? slots_.begin() : at + 1;
  }
  return *at;
}

void NodeSet::reserve(uint64_t more) {
  const uint64_t most = size_ + (disjoint_ ? more : std::min(more, known_)) + 1;
  nodes_.resize(most);
  origins_.resize(disjoint_ ? most : 0);
  if (direct_ || 2 * most <= slots_.size()) {
    return;
  }
  const uint64_t slots = std::bit_ceil(2 * most);
  direct_ = !disjoint_ && known_ <= 2 * slots;
  if (direct_) {
    positions_.resize(known_);
    std::ranges::fill(positions_, kNoNode);
  } else {
    slots_.resize(slots);
    std::memset(slots_.begin(), UINT8_MAX, slots * sizeof(Slot));
  }
  const auto origin_at = [&](uint64_t i) { return disjoint_ ? origins_[i] : 0; };
  // Iterates backwards, so that a repeated seed maps to its first position.
  for (auto i = static_cast<uint32_t>(size_); i-- > 0;) {
    if (nodes_[i] != kNoNode && direct_) {
      positions_[nodes_[i]] = i;
    } else if (nodes_[i] != kNoNode) {
      const uint64_t later = i - std::min<uint64_t>(i, kNodesAhead);
      __builtin_prefetch(home(nodes_[later], origin_at(later)), 1);
      slot(nodes_[i], origin_at(i)) = {.node = nodes_[i], .position = i};
    }
  }
}

uint32_t NodeSet::find(uint32_t node, uint32_t origin) const {
  return direct_ ? positions_[node] : slot(node, origin).position;
}

void NodeSet::add_directly(std::span<uint32_t> nodes) {
  uint32_t* positions = positions_.begin();
  uint32_t* reached = nodes_.begin();
  auto size = static_cast<uint32_t>(size_);
  for (uint64_t i = 0; i < nodes.size(); ++i) {
    __builtin_prefetch(positions + nodes[std::min(i + kNodesAhead, nodes.size() - 1)], 1);
    const uint32_t node = reached[size] = nodes[i];
    const uint32_t position = std::min(positions[node], size);
    nodes[i] = positions[node] = position;
    size += position == size ? 1 : 0;
  }
  size_ = size;
}

void NodeSet::add(std::span<uint32_t> nodes, const uint32_t* origins) {
  reserve(nodes.size());
  if (direct_) {
    add_directly(nodes);
    return;
  }
  const auto origin_at = [&](uint64_t i) { return disjoint_ ? origins[i] : 0; };
  for (uint64_t i = 0; i < nodes.size(); ++i) {
    const uint64_t later = std::min(i + kNodesAhead, nodes.size() - 1);
    __builtin_prefetch(home(nodes[later], origin_at(later)), 1);
    Slot& found = slot(nodes[i], origin_at(i));
    if (found.node == kNoNode) {
      found = {.node = nodes[i], .position = static_cast<uint32_t>(size_)};
      if (disjoint_) {
        origins_[size_] = origins[i];
      }
      nodes_[size_++] = nodes[i];
    }
    nodes[i] = found.position;
  }
}

}  // namespace pinion::graph
