// Finding a row on a GPU, where the acquire load of hash::probe() would invalidate the L1 cache for
// every bucket. Here a bucket is four plain loads of 16 bytes.
//
// Beside a writer those may be of different ages, so a slot can look live before its word or its
// row has arrived. What has not arrived is still zero, or is the earlier row of the same erased
// key. So only a hit with a zero in it is in doubt, and is probed again in order.
#pragma once

#include "backend/drivers/cuda/kernel_parts.h"
#include "backend/hash/probe.h"

namespace pinion::drivers::cuda {

PINION_HOST_DEVICE inline hash::Bucket load_unordered(const hash::Bucket& bucket) {
#ifdef __CUDA_ARCH__
  const auto* quarters = reinterpret_cast<const uint4*>(&bucket);
  const uint4 d = quarters[3];
  const uint4 c = quarters[2];
  const uint4 b = quarters[1];
  const uint4 a = quarters[0];
  const auto word = [](uint32_t low, uint32_t high) { return (uint64_t{high} << 32U) | low; };
  return {{word(a.x, a.y), word(a.z, a.w), word(b.x, b.y), word(b.z, b.w), word(c.x, c.y)},
          {c.z, c.w, d.x, d.y, d.z},
          d.w};
#else
  hash::Bucket copy{};
  for (uint32_t slot = 0; slot < hash::kSlots; ++slot) {
    copy.keys[slot] = hash::load_relaxed(bucket.keys[slot]);
    copy.rows[slot] = hash::load_relaxed(bucket.rows[slot]);
  }
  copy.state = hash::load_relaxed(bucket.state);  // last, which is the least safe order
  return copy;
#endif
}

// As hash::find_row(). Tests give a `load` that tears.
template <class Load>
PINION_HOST_DEVICE int64_t find_row_with(const PinionHashLookup& lookup, uint64_t i, Load load) {
  if (lookup.valid != nullptr && lookup.valid[i] == 0) {
    return -1;
  }
  const uint64_t word = lookup.queries[i];
  const uint64_t hash = hash::hash_key(word, static_cast<const hash::Header*>(lookup.table)->seed);
  uint64_t index = hash::home_bucket(hash, lookup.bucket_count);
  // A string's bytes must be read after its slot, and the bound matters only to a damaged table.
  const uint64_t most = PINION_HASH_MAX_PROBES(lookup.bucket_count);
  for (uint64_t left = lookup.key_text.ends == nullptr ? most : 0; left > 0; --left) {
    const hash::Bucket bucket = load(hash::buckets_of(lookup.table)[index]);
    bool hit = false;
    uint32_t row = 0;
    for (uint32_t slot = 0; slot < hash::kSlots; ++slot) {  // no early exit, to stay in registers
      const bool match = bucket.keys[slot] == word && ((bucket.state >> slot) & 1U) != 0 && !hit;
      row = match ? bucket.rows[slot] : row;
      hit = hit || match;
    }
    if (hit && word != 0 && row != 0 && row < lookup.row_count) {
      return row;
    }
    if (hit) {
      break;
    }
    if ((bucket.state & hash::overflow_bit(hash)) == 0) {
      return -1;
    }
    index = hash::next_bucket(index, lookup.bucket_count);
  }
  return hash::find_row(lookup, i);
}

PINION_HOST_DEVICE inline int64_t find_row_quickly(const PinionHashLookup& lookup, uint64_t i) {
  return find_row_with(lookup, i,
                       [](const hash::Bucket& bucket) { return load_unordered(bucket); });
}

struct FindRow {
  PinionHashLookup lookup;

  PINION_HOST_DEVICE void operator()(uint64_t i) const {
    lookup.rows[i] = find_row_quickly(lookup, i);
  }
};

}  // namespace pinion::drivers::cuda
