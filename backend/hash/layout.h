// The table format of pinion/hash_layout.h, under the names that the C++ kernels use.
#pragma once

#include <pinion/hash_extension.h>
#include <pinion/hash_layout.h>

#include <cstdint>

#ifdef __CUDACC__
#define PINION_HOST_DEVICE __host__ __device__
#else
#define PINION_HOST_DEVICE
#endif

namespace pinion::hash {

inline constexpr uint64_t kLineBytes = PINION_HASH_LINE_BYTES;
inline constexpr uint32_t kSlots = PINION_HASH_SLOTS;
inline constexpr uint32_t kAllSlots = PINION_HASH_LIVE_BITS;
inline constexpr uint32_t kTakenShift = PINION_HASH_TAKEN_SHIFT;
inline constexpr uint32_t kOverflowBits = PINION_HASH_OVERFLOW_BITS;
inline constexpr uint64_t kMaxKeys = PINION_HASH_MAX_KEYS;
inline constexpr uint64_t kMagic = PINION_HASH_MAGIC;

using Header = PinionHashHeader;
using Bucket = PinionHashBucket;

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
static_assert(sizeof(Header) == kLineBytes && sizeof(Bucket) == kLineBytes);

PINION_HOST_DEVICE inline Bucket* buckets_of(void* table) {
  return static_cast<Bucket*>(table) + 1;
}

PINION_HOST_DEVICE inline const Bucket* buckets_of(const void* table) {
  return static_cast<const Bucket*>(table) + 1;
}

PINION_HOST_DEVICE constexpr uint64_t bucket_count_for(uint64_t keys) {
  return PINION_HASH_BUCKETS_FOR(keys);
}

PINION_HOST_DEVICE inline uint64_t multiply_high(uint64_t a, uint64_t b) {
  return pinion_hash_multiply_high(a, b);
}

PINION_HOST_DEVICE inline uint64_t multiply_and_fold(uint64_t a, uint64_t b) {
  return pinion_hash_multiply_and_fold(a, b);
}

PINION_HOST_DEVICE inline uint64_t hash_key(uint64_t key, uint64_t seed) {
  return pinion_hash_key(key, seed);
}

PINION_HOST_DEVICE inline uint64_t home_bucket(uint64_t hash, uint64_t bucket_count) {
  return pinion_hash_home_bucket(hash, bucket_count);
}

PINION_HOST_DEVICE inline uint64_t next_bucket(uint64_t bucket, uint64_t bucket_count) {
  return pinion_hash_next_bucket(bucket, bucket_count);
}

PINION_HOST_DEVICE inline uint32_t overflow_bit(uint64_t hash) {
  return pinion_hash_overflow_bit(hash);
}

PINION_HOST_DEVICE inline uint32_t taken_slots(uint32_t state) {
  return pinion_hash_taken_slots(state);
}

PINION_HOST_DEVICE inline uint32_t slot_bits(uint32_t slot) {
  return pinion_hash_slot_bits(slot);
}

PINION_HOST_DEVICE inline Header new_header(uint64_t seed, uint64_t rows) {
  return {kMagic, PINION_HASH_LAYOUT_VERSION, seed, rows, rows, {}};
}

}  // namespace pinion::hash
