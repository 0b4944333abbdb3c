// A Pool's statistics.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace pinion {

struct Gauge {
  size_t current = 0;
  size_t peak = 0;
  uint64_t added = 0;
  uint64_t removed = 0;

  void add(size_t amount) {
    current += amount;
    added += amount;
    peak = std::max(peak, current);
  }

  void remove(size_t amount) {
    current -= amount;
    removed += amount;
  }
};

struct PoolStats {
  Gauge allocations;      // blocks that callers hold
  Gauge active_blocks;    // live blocks, and freed ones that a stream may still use
  Gauge requested_bytes;  // what callers asked for
  Gauge allocated_bytes;  // what callers got, after rounding
  Gauge active_bytes;     // of the active blocks
  Gauge segments;         // allocations held from the source
  Gauge reserved_bytes;   // total size of the segments
  uint64_t retries = 0;   // allocations that had to release cached memory
  uint64_t failures = 0;  // allocations that threw OutOfMemory

  void reset_peaks() {
    for_each_gauge([](Gauge& gauge) { gauge.peak = gauge.current; });
  }

  void reset_totals() {
    for_each_gauge([](Gauge& gauge) { gauge.added = gauge.removed = 0; });
    retries = failures = 0;
  }

 private:
  template <class Visit>
  void for_each_gauge(const Visit& visit) {
    for (Gauge* gauge : {&allocations, &active_blocks, &requested_bytes, &allocated_bytes,
                         &active_bytes, &segments, &reserved_bytes}) {
      visit(*gauge);
    }
  }
};

}  // namespace pinion
