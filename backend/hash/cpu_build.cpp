// Puts keys whose rows are known into buckets: a build, and an append.
#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <memory>
#include <vector>

#include "backend/hash/cpu_kernels.h"
#include "backend/hash/cpu_placement.h"

namespace pinion::hash {
namespace {

constexpr uint64_t kNoDuplicate = UINT64_MAX;

// Readers see the slot whole or not at all.
bool take_slot(const Placer& placer, Bucket& bucket, uint64_t key, uint32_t row) {
  const uint32_t state = bucket.state;
  const uint32_t slot = placer.free_slot(bucket, state, key);
  if (slot == kSlots) [[unlikely]] {
    return false;
  }
  store_relaxed(bucket.keys[slot], key);
  store_relaxed(bucket.rows[slot], row);
  store_release(bucket.state, state | slot_bits(slot));
  return true;
}

struct Builder : Placer {
  uint64_t duplicate = kNoDuplicate;

  void prepare(uint64_t begin, uint64_t end) const {
    std::memset(buckets + begin, 0, (end - begin) * sizeof(Bucket));
  }

  template <class Matcher>
  bool place(Entry entry) {
    Bucket& bucket = buckets[entry.bucket];
    const uint64_t key = keys[entry.position];
    if ((Matcher::match(bucket, key) & bucket.state) != 0) [[unlikely]] {
      duplicate = std::min<uint64_t>(duplicate, entry.position);
      return true;
    }
    return take_slot(*this, bucket, key, entry.position);
  }
};

struct Appender : Placer {
  PinionHashUpdate update;

  void prepare(uint64_t /*begin*/, uint64_t /*end*/) const {}

  // Reuses the word's tombstone, or erasing and re-adding one key would fill bucket after bucket.
  template <class Matcher>
  [[nodiscard]] bool place(Entry entry) const {
    Bucket& bucket = buckets[entry.bucket];
    const uint64_t key = keys[entry.position];
    const uint32_t row = appended_row(update, entry.position);
    const uint32_t erased = taken_slots(bucket.state) & ~bucket.state;
    if (const uint32_t slots = erased != 0 ? Matcher::match(bucket, key) & erased : 0) {
      const auto slot = static_cast<uint32_t>(std::countr_zero(slots));
      store_release(bucket.rows[slot], row);
      store_release(bucket.state, bucket.state | slot_bits(slot));
      return true;
    }
    return take_slot(*this, bucket, key, row);
  }
};

// Returns the final state of each thread's copy of the placer.
template <class Kind>
std::vector<Kind> place_all(const Kind& placer, const Partition& partition, VectorPath path) {
  std::vector<Kind> placers(partition.parts(), placer);
  // Few keys spill, but allocating for all up front means that nothing can fail mid-change.
  const auto spills = std::make_unique_for_overwrite<Entry[]>(placer.count);
  std::atomic<uint64_t> spill_count = 0;
  partition.run([&](int32_t part, uint64_t begin, uint64_t end) {
    placer.prepare(begin, end);
    run_on(path, [&]<class Matcher>(Matcher) {
      placers[part] = place_own<Matcher>(placer, begin, end,
                                         [&](Entry entry) { spills[spill_count++] = entry; });
    });
  });
  place_spilled(placers[0], std::span(spills.get(), spill_count.load()));
  return placers;
}

}  // namespace

int64_t cpu_build(const PinionHashBuild& build, const PinionThreads& threads, VectorPath path) {
  check_capacity(build.count, build.bucket_count);
  *static_cast<Header*>(build.table) = new_header(build.seed, build.count);
  const Builder builder{
      {buckets_of(build.table), build.bucket_count, build.seed, build.keys, build.count}};
  uint64_t duplicate = kNoDuplicate;
  for (const Builder& part :
       place_all(builder, Partition(threads, build.bucket_count, kBucketsPerThread), path)) {
    duplicate = std::min(duplicate, part.duplicate);
  }
  return duplicate == kNoDuplicate ? -1 : static_cast<int64_t>(duplicate);
}

void cpu_append(const PinionHashUpdate& update, const PinionThreads& threads, VectorPath path) {
  check_capacity(update.row_end, update.bucket_count);
  Header& header = *static_cast<Header*>(update.table);
  const Appender appender{
      {buckets_of(update.table), update.bucket_count, header.seed, update.keys, update.count},
      update};
  place_all(appender, partition_buckets(threads, update.bucket_count, update.count), path);
  store_release(header.rows, update.row_end);
  store_release(header.size, header.size + update.count);
}

}  // namespace pinion::hash
