// Finding and erasing one key at a time: the reference implementation, for any device.
#pragma once

#include <cstdint>

#include "backend/hash/atomics.h"
#include "backend/hash/layout.h"
#include "backend/hash/text.h"

namespace pinion::hash {

// One bit for each slot that holds `word`. Only taken slots hold anything.
PINION_HOST_DEVICE inline uint32_t slots_with(const Bucket& bucket, uint64_t word) {
  uint32_t slots = 0;
  for (uint32_t slot = 0; slot < kSlots; ++slot) {
    slots |= static_cast<uint32_t>(read_beside_writer(bucket.keys[slot]) == word) << slot;
  }
  return slots;
}

// Calls accept(bucket, slot) for each live slot that holds `word`, until it returns true.
// bucket_at(index) supplies the buckets. The probe limit matters only for a damaged table.
template <class BucketAt, class Accept>
PINION_HOST_DEVICE bool probe(const BucketAt& bucket_at, uint64_t bucket_count, uint64_t seed,
                              uint64_t word, const Accept& accept) {
  const uint64_t hash = hash_key(word, seed);
  uint64_t index = home_bucket(hash, bucket_count);
  for (uint64_t probes = 0; probes < PINION_HASH_MAX_PROBES(bucket_count); ++probes) {
    auto&& bucket = bucket_at(index);
    const uint32_t state = load_acquire(bucket.state);
    const uint32_t slots = slots_with(bucket, word) & state;
    for (uint32_t slot = 0; slot < kSlots; ++slot) {
      if (((slots >> slot) & 1U) != 0 && accept(bucket, slot)) {
        return true;
      }
    }
    if ((state & overflow_bit(hash)) == 0) {
      break;
    }
    index = next_bucket(index, bucket_count);
  }
  return false;
}

// The row of query `i`, or -1.
PINION_HOST_DEVICE inline int64_t find_row(const PinionHashLookup& lookup, uint64_t i) {
  if (lookup.valid != nullptr && lookup.valid[i] == 0) {
    return -1;
  }
  uint32_t row = 0;
  const bool found =
      probe([&](uint64_t index) -> const Bucket& { return buckets_of(lookup.table)[index]; },
            lookup.bucket_count, static_cast<const Header*>(lookup.table)->seed, lookup.queries[i],
            [&](const Bucket& bucket, uint32_t slot) {
              row = read_beside_writer(bucket.rows[slot]);
              return row < lookup.row_count &&
                     (lookup.key_text.ends == nullptr ||
                      text_at(lookup.key_text, row) == text_at(lookup.query_text, i));
            });
  return found ? int64_t{row} : -1;
}

// Returns whether this call erased pair `i`. Among concurrent calls for one pair, only one does.
PINION_HOST_DEVICE inline bool erase_pair(const PinionHashUpdate& update, uint64_t i) {
  return update.rows[i] >= 0 &&
         probe([&](uint64_t index) -> Bucket& { return buckets_of(update.table)[index]; },
               update.bucket_count, static_cast<const Header*>(update.table)->seed, update.keys[i],
               [&](Bucket& bucket, uint32_t slot) {
                 const uint32_t live = 1U << slot;
                 return bucket.rows[slot] == update.rows[i] &&
                        (AtomicRef<uint32_t>(bucket.state).fetch_and(~live) & live) != 0;
               });
}

// The row that append() gives to key `i`.
PINION_HOST_DEVICE inline uint32_t appended_row(const PinionHashUpdate& update, uint64_t i) {
  return static_cast<uint32_t>(update.rows != nullptr ? static_cast<uint64_t>(update.rows[i])
                                                      : update.row_end - update.count + i);
}

}  // namespace pinion::hash
