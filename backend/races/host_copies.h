// The copies to and from pinned memory that the host has not waited for. Operators that use that
// memory are in the history. This finds the other uses, such as NumPy's.
#pragma once

#include <cstdint>
#include <functional>
#include <list>

#include "backend/races/lane.h"
#include "backend/races/page_watch.h"
#include "backend/races/region.h"
#include "backend/races/report.h"

namespace pinion::races {

// Pinned memory around a copy. Only its whole pages are watched, as the others may hold anything,
// such as the heap's own records.
struct PinnedMemory {
  intptr_t start;
  intptr_t end;
  bool is_from_pool;  // any other may be read-only
};

class HostCopies {
 public:
  struct Copy {
    const void* allocation;  // null for memory that is pinned in place
    Region region;
    Use use;  // a download writes
    uint64_t fingerprint = 0;
    page_watch::Hold watch{};
  };
  using Test = std::function<bool(const Copy&)>;

  explicit HostCopies(Findings& findings) : findings_(findings) {}

  // Call it before the copy runs, and after the earlier ones have.
  void add(const void* allocation, const PinnedMemory& memory, const Region& region,
           const Use& use);
  // Reports the uploads among these whose sources have changed, as seen at `site`.
  void verify(const Test& test, const Site& site);
  void erase_if(const Test& test) { copies_.remove_if(test); }
  // Does both.
  void end_if(const Test& test, const Site& site);

  [[nodiscard]] bool any(const Test& test) const;
  [[nodiscard]] size_t size() const { return copies_.size(); }

  // The test for the copies that race with an access by the host.
  static Test conflicts_with(const Region& region, bool writes);
  // Reports the copies that race with an access that no operator makes.
  void touch(const Region& region, bool writes, const Site& site);

 private:
  Findings& findings_;
  std::list<Copy> copies_;
};

}  // namespace pinion::races
