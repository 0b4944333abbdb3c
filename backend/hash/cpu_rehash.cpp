// Home buckets rise with the hash at every table size, so moving keys to a larger table with the
// same seed reads one table and writes the other from front to back.
#include <pinion/threads.hpp>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <memory>
#include <span>

#include "backend/hash/cpu_kernels.h"
#include "backend/hash/cpu_placement.h"

namespace pinion::hash {
namespace {

// How many buckets are zeroed at a time, just before they are filled.
constexpr uint64_t kClearedBuckets = 256;

struct Slot {
  uint64_t key;
  uint32_t row;
};

// Tries the buckets from `index` up to `end`. Returns false if all are full.
bool place(Bucket* buckets, uint64_t index, uint64_t end, Slot slot, uint64_t hash) {
  for (; index < end; ++index) {
    Bucket& bucket = buckets[index];
    if (const auto free = static_cast<uint32_t>(std::countr_one(bucket.state & kAllSlots));
        free < kSlots) [[likely]] {
      bucket.keys[free] = slot.key;
      bucket.rows[free] = slot.row;
      bucket.state |= slot_bits(free);
      return true;
    }
    bucket.state |= overflow_bit(hash);
  }
  return false;
}

// Fills the buckets in [begin, end), and calls spill(slot) for keys that pass their end.
template <class Spill>
void rehash_part(const PinionHashRehash& rehash, uint64_t begin, uint64_t end, const Spill& spill) {
  const uint64_t seed = static_cast<const Header*>(rehash.from)->seed;
  const uint64_t count = rehash.bucket_count;
  const uint64_t old_count = rehash.from_bucket_count;
  const Bucket* from = buckets_of(rehash.from);
  Bucket* to = buckets_of(rehash.table);
  uint64_t cleared = begin;
  const auto clear_to = [&](uint64_t edge) {
    edge = std::min(edge, end);
    std::memset(to + cleared, 0, (edge - cleared) * sizeof(Bucket));
    cleared = edge;
  };

  // Past this part's last home bucket in the old table, only overflowed keys can belong to it.
  uint64_t index = begin * old_count / count;
  const uint64_t homes = (end * old_count / count) - index + 1;
  for (uint64_t read = 1; read <= old_count; ++read, index = next_bucket(index, old_count)) {
    const Bucket& bucket = from[index];
    for (uint32_t live = bucket.state & kAllSlots; live != 0; live &= live - 1) {
      const int position = std::countr_zero(live);
      const Slot slot{.key = bucket.keys[position], .row = bucket.rows[position]};
      const uint64_t hash = hash_key(slot.key, seed);
      uint64_t next = home_bucket(hash, count);
      if (next - begin >= end - begin) [[unlikely]] {
        continue;
      }
      while (!place(to, next, cleared, slot, hash)) {
        if (cleared == end) {
          spill(slot);
          break;
        }
        next = std::max(next, cleared);
        clear_to(next + kClearedBuckets);
      }
    }
    if (read >= homes && (bucket.state & kOverflowBits) == 0) {
      break;
    }
  }
  clear_to(end);
}

}  // namespace

void cpu_rehash(const PinionHashRehash& rehash, const PinionThreads& threads) {
  const Header& header = *static_cast<Header*>(rehash.table) =
      *static_cast<const Header*>(rehash.from);
  const uint64_t count = rehash.bucket_count;
  // Sized for the worst case, in which every slot spills. Hardly any of it is touched.
  const auto spills = std::make_unique_for_overwrite<Slot[]>(rehash.from_bucket_count * kSlots);
  std::atomic<uint64_t> spill_count = 0;
  Partition(threads, count, kBucketsPerThread).run([&](int32_t, uint64_t begin, uint64_t end) {
    run_on(best_vector_path(), [&](auto) {
      rehash_part(rehash, begin, end, [&](Slot slot) { spills[spill_count++] = slot; });
    });
  });
  Bucket* buckets = buckets_of(rehash.table);
  for (const Slot slot : std::span(spills.get(), spill_count.load())) {
    const uint64_t hash = hash_key(slot.key, header.seed);
    if (!place(buckets, home_bucket(hash, count), count, slot, hash)) {
      place(buckets, 0, count, slot, hash);
    }
  }
}

}  // namespace pinion::hash
