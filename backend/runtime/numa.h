// Asks the kernel for pages on one NUMA node. Does nothing if refused, or with a single node.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace pinion {

// While it lives, pages that this thread first touches prefer the node. A policy that the user has
// set, as with numactl, stays in force instead.
class NodePreference {
 public:
  explicit NodePreference(std::optional<int32_t> node);
  ~NodePreference();
  NodePreference(const NodePreference&) = delete;
  NodePreference& operator=(const NodePreference&) = delete;

  // Applies the preference to the range's whole pages. It affects only pages not yet touched.
  void apply_to(void* address, size_t bytes) const;

 private:
  std::optional<int32_t> node_;  // empty unless the policy was changed
};

}  // namespace pinion
