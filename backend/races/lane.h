// One stream's uses of one allocation.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "backend/races/region.h"
#include "backend/races/report.h"

namespace pinion::races {

struct Use {
  uint64_t tick;    // of its stream
  uint64_t serial;  // rises with each use, on any stream
  Access access;
};

// Whatever races with a use also races with a later one of the same bytes, so the earlier one can
// be dropped. The lane's size therefore depends on the allocation's, and not on the time.
class Lane {
 public:
  // `finished` is the last tick that the host has waited for.
  void add(Footprint footprint, Use use, uint64_t finished);
  // A use after the tick `known` that conflicts with the access, or null.
  [[nodiscard]] const Use* conflict(const Footprint& footprint, bool writes, uint64_t known) const;
  void erase_if(const std::function<bool(const Footprint&, const Use&)>& test);

  // Null if the lane is empty.
  [[nodiscard]] const Use* last() const;
  // How many regions and rows it holds.
  [[nodiscard]] size_t size() const { return whole_.size() + rows_; }

 private:
  void drop_covered_regions();
  void drop_repeated_rows();

  std::map<std::pair<Region, bool>, Use> whole_;    // by region, and whether it is written
  std::vector<std::pair<Footprint, Use>> indexed_;  // oldest first
  size_t rows_ = 0;                                 // at least the number in indexed_
  size_t prune_at_ = 0;
  uint64_t latest_ = 0;  // no use has a later tick
};

}  // namespace pinion::races
