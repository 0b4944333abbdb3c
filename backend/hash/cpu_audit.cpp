#include <algorithm>
#include <bit>
#include <span>

#include "backend/hash/cpu_kernels.h"

namespace pinion::hash {
namespace {

// Every miss that starts in a run of overflowed buckets may walk to its end. Each further bucket
// makes a run about a third less likely, so no real table comes near this.
constexpr uint64_t kLongestRun = 4096;
static_assert(PINION_HASH_MAX_PROBES(UINT64_MAX) > 2 * kLongestRun, "a run may wrap round");

bool is_possible(uint32_t state) {
  const uint32_t taken = taken_slots(state);
  const uint32_t allowed =
      taken | (taken << kTakenShift) | (taken == kAllSlots ? kOverflowBits : 0);
  return (taken & (taken + 1)) == 0 && (state & ~allowed) == 0;
}

}  // namespace

const char* cpu_audit_header(const void* table, uint64_t bucket_count, uint64_t capacity) {
  const Header& header = *static_cast<const Header*>(table);
  if (header.magic != kMagic || header.version != PINION_HASH_LAYOUT_VERSION ||
      std::ranges::any_of(header.reserved, [](uint64_t word) { return word != 0; })) {
    return "its header is not that of this layout";
  }
  if (capacity > kMaxKeys || bucket_count != bucket_count_for(capacity)) {
    return "its buckets do not fit its capacity";
  }
  return header.size > header.rows || header.rows > capacity ? "its counts exceed its capacity"
                                                             : nullptr;
}

const char* cpu_audit(const void* table, uint64_t bucket_count, uint64_t capacity) {
  const Header& header = *static_cast<const Header*>(table);
  if (const char* fault = cpu_audit_header(table, bucket_count, capacity)) {
    return fault;
  }
  uint64_t live = 0;
  uint64_t taken = 0;
  uint64_t run = 0;
  for (const Bucket& bucket : std::span(buckets_of(table), bucket_count)) {
    run = (bucket.state & kOverflowBits) != 0 ? run + 1 : 0;
    if (!is_possible(bucket.state) || run > kLongestRun) {
      return "a bucket's state is impossible";
    }
    live += std::popcount(bucket.state & kAllSlots);
    taken += std::popcount(taken_slots(bucket.state));
  }
  return live != header.size || taken > header.rows ? "its slots do not match its counts" : nullptr;
}

}  // namespace pinion::hash
