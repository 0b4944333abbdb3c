// The nodes of one type that a sample has reached, numbered in order of first occurrence.
#pragma once

#include <cstdint>
#include <span>

#include "backend/graph/array.h"

namespace pinion::graph {

inline constexpr uint32_t kNoNode = UINT32_MAX;

// In a disjoint sample, a node is there once for each origin: the seed that it was reached from.
class NodeSet {
 public:
  // Keeps the memory. Nodes are less than `known`.
  void reset(uint64_t known, bool disjoint);

  // Seeds come first. Each gets a position, even if it is a duplicate or kNoNode.
  void add_seed(uint32_t node, uint32_t origin);

  // Adds the nodes that are new, and replaces each by its position.
  void add(std::span<uint32_t> nodes, const uint32_t* origins);

  // Reserves capacity for this many more nodes, and builds the index that find() needs.
  void reserve(uint64_t more);
  // A position, or kNoNode.
  [[nodiscard]] uint32_t find(uint32_t node, uint32_t origin) const;

  [[nodiscard]] std::span<const uint32_t> nodes() const { return {nodes_.begin(), size_}; }
  [[nodiscard]] std::span<const uint32_t> origins() const {
    return {origins_.begin(), disjoint_ ? size_ : 0};
  }

 private:
  struct Slot {
    uint32_t node;
    uint32_t position;
  };

  [[nodiscard]] Slot* home(uint32_t node, uint32_t origin) const;
  [[nodiscard]] Slot& slot(uint32_t node, uint32_t origin) const;
  void add_directly(std::span<uint32_t> nodes);

  uint64_t known_ = 0;
  bool disjoint_ = false;
  uint64_t size_ = 0;
  Array<uint32_t> nodes_;
  Array<uint32_t> origins_;

  // The index is a hash table (slots_), until an array by node (positions_) would be no larger.
  bool direct_ = false;
  Array<Slot> slots_;
  Array<uint32_t> positions_;
};

}  // namespace pinion::graph
