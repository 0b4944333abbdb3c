// How the CPU's kernels share out the work of putting keys into buckets.
//
// Each thread owns a range of buckets, reads every key, and places those whose home it owns.
// Hashing a key once per thread costs far less than an atomic update or a partitioning pass.
#pragma once

#include <pinion/threads.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <span>
#include <stdexcept>

#include "backend/hash/vector_path.h"

namespace pinion::hash {

inline constexpr uint64_t kBucketsPerThread = 4096;
inline constexpr uint64_t kPrefetchDistance = 48;

// A key being placed. Equal keys probe the same buckets in input order, so the first one wins.
struct Entry {
  uint32_t position;
  uint32_t bucket;
};

// The keys and their table. A kernel derives from this and adds place<Matcher>(entry), which
// returns false if the key must try the next bucket.
struct Placer {
  Bucket* buckets;
  uint64_t bucket_count;
  uint64_t seed;
  const uint64_t* keys;
  uint64_t count;

  // Returns kSlots if the bucket is full, and then sets the key's overflow bit in it.
  [[nodiscard]] uint32_t free_slot(Bucket& bucket, uint32_t state, uint64_t key) const {
    const auto slot = static_cast<uint32_t>(std::countr_one(taken_slots(state)));
    if (slot == kSlots) [[unlikely]] {
      store_release(bucket.state, state | overflow_bit(hash_key(key, seed)));
    }
    return slot;
  }
};

inline void check_capacity(uint64_t rows, uint64_t bucket_count) {
  if (rows > kMaxKeys || bucket_count == 0 || bucket_count > UINT32_MAX ||
      rows > bucket_count * kSlots) {
    throw std::invalid_argument("the keys do not fit the hash table");
  }
}

// Few keys need few threads, however large the table.
inline Partition partition_buckets(const PinionThreads& threads, uint64_t bucket_count,
                                   uint64_t key_count) {
  constexpr uint64_t kKeysPerThread = 2048;
  const uint64_t grain = bucket_count * kKeysPerThread / std::max<uint64_t>(key_count, 1);
  return {threads, bucket_count, std::max(grain, kBucketsPerThread / 8)};
}

// Places the keys whose home is in [begin, end), and returns the placer's final state. Keys that
// find no free slot before `end` go to spill(entry).
//
// Entries are queued while their buckets are prefetched. Pushes and pops alternate in small groups,
// so hashing overlaps the fetches. An entry whose bucket is full is requeued for the next bucket.
template <class Matcher, class Kind, class Spill>
Kind place_own(Kind placer, uint64_t begin, uint64_t end, const Spill& spill) {
  constexpr uint64_t kGroup = 32;
  constexpr uint64_t kRing = 128;
  static_assert(kRing > kGroup + kPrefetchDistance);
  std::array<Entry, kRing> ring;
  uint64_t head = 0;
  uint64_t fetched = 0;
  uint64_t tail = 0;
  for (uint64_t position = 0; position < placer.count;) {
    for (const uint64_t last = std::min(position + kGroup, placer.count); position < last;
         ++position) {
      const uint64_t home =
          home_bucket(hash_key(placer.keys[position], placer.seed), placer.bucket_count);
      ring[tail % kRing] = {.position = static_cast<uint32_t>(position),
                            .bucket = static_cast<uint32_t>(home)};
      tail += static_cast<uint64_t>(home - begin < end - begin);
    }
    for (; fetched < std::min(tail, kPrefetchDistance); ++fetched) {
      __builtin_prefetch(placer.buckets + ring[fetched % kRing].bucket, 1);
    }
    const uint64_t waiting = position < placer.count ? kPrefetchDistance : 0;
    while (tail - head > waiting) {
      if (fetched < tail) [[likely]] {
        __builtin_prefetch(placer.buckets + ring[fetched++ % kRing].bucket, 1);
      }
      const Entry entry = ring[head++ % kRing];
      if (placer.template place<Matcher>(entry)) [[likely]] {
        continue;
      }
      if (entry.bucket + 1 == end) {
        spill(entry);
      } else {
        ring[tail++ % kRing] = {.position = entry.position, .bucket = entry.bucket + 1};
      }
    }
  }
  return placer;
}

// Once the threads have finished, spilled keys may go anywhere.
template <class Kind>
void place_spilled(Kind& placer, std::span<const Entry> entries) {
  for (Entry entry : entries) {
    for (uint64_t probes = 0; probes < placer.bucket_count; ++probes) {
      entry.bucket = static_cast<uint32_t>(next_bucket(entry.bucket, placer.bucket_count));
      if (placer.template place<PortableMatcher>(entry)) {
        break;
      }
    }
  }
}

}  // namespace pinion::hash
