// The table format and the rules for probing it: one source for every device.
//
// A table is a Header and then buckets, each one cache line. A key lives in its home bucket, or in
// the first later one (wrapping round) that had room. A zeroed bucket is empty, and no key value
// is reserved.
//
// Erasing leaves a tombstone: it only clears the slot's live bit, and only the same word may reuse
// the slot. A writer sets that bit last and a reader loads it first, so lookups
// need no lock. Each key that is added uses up a row, so the row limit also bounds the taken slots.
#pragma once

#include <pinion/hash_extension.h>

#include <cstdint>

#ifdef __CUDACC__
#define PINION_HOST_DEVICE __host__ __device__
#else
#define PINION_HOST_DEVICE
#endif

namespace pinion::hash {

inline constexpr uint64_t kLineBytes = 64;
inline constexpr uint32_t kSlots = 5;
inline constexpr uint32_t kAllSlots = (1U << kSlots) - 1;
inline constexpr uint32_t kTakenShift = 8;
inline constexpr uint32_t kOverflowBits = 0xFFFF0000;
inline constexpr uint64_t kMaxKeys = UINT32_MAX;
inline constexpr uint64_t kMagic = 0x54484E4F494E4950;  // "PINIONHT", little-endian

struct Header {
  uint64_t magic;
  uint64_t version;
  uint64_t seed;
  uint64_t rows;         // given out so far
  uint64_t size;         // those of them that are not erased
  uint64_t reserved[3];  // zero
};

struct Bucket {
  uint64_t keys[kSlots];
  uint32_t rows[kSlots];
  // Bits 0 to 4: the live slots. Bits 8 to 12: the slots taken, live or erased, from the first on.
  // Bits 16 to 31: the overflow_bit() of every key that found this bucket full, so that most misses
  // end here even when it is.
  uint32_t state;
};

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
static_assert(sizeof(Header) == kLineBytes && sizeof(Bucket) == kLineBytes);

PINION_HOST_DEVICE inline Bucket* buckets_of(void* table) {
  return static_cast<Bucket*>(table) + 1;
}

PINION_HOST_DEVICE inline const Bucket* buckets_of(const void* table) {
  return static_cast<const Bucket*>(table) + 1;
}

// The maximum load factor is 0.65: 19.7 bytes a key, with about 7% of keys away from home.
PINION_HOST_DEVICE constexpr uint64_t bucket_count_for(uint64_t keys) {
  return (keys * 4 / 13) + 1;
}

PINION_HOST_DEVICE inline uint64_t multiply_high(uint64_t a, uint64_t b) {
  return static_cast<uint64_t>((static_cast<__uint128_t>(a) * b) >> 64U);
}

PINION_HOST_DEVICE inline uint64_t multiply_and_fold(uint64_t a, uint64_t b) {
  const __uint128_t product = static_cast<__uint128_t>(a) * b;
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64U);
}

// Folding brings the key's high bits down. The second product then carries every bit up to where
// home_bucket() reads, which evenly spaced keys need.
PINION_HOST_DEVICE inline uint64_t hash_key(uint64_t key, uint64_t seed) {
  return multiply_and_fold(key ^ seed, 0x9E3779B97F4A7C15) * 0xD1342543DE82EF95;
}

PINION_HOST_DEVICE inline uint64_t home_bucket(uint64_t hash, uint64_t bucket_count) {
  return multiply_high(hash, bucket_count);
}

PINION_HOST_DEVICE inline uint64_t next_bucket(uint64_t bucket, uint64_t bucket_count) {
  return bucket + 1 == bucket_count ? 0 : bucket + 1;
}

// Drawn from bits below those that choose the home bucket, even in the largest table.
PINION_HOST_DEVICE inline uint32_t overflow_bit(uint64_t hash) {
  return 0x10000U << ((hash >> 24U) & 15U);
}

PINION_HOST_DEVICE inline uint32_t taken_slots(uint32_t state) {
  return (state >> kTakenShift) & kAllSlots;
}

// The state bits of a slot that is taken and live.
PINION_HOST_DEVICE inline uint32_t slot_bits(uint32_t slot) {
  return (1U | (1U << kTakenShift)) << slot;
}

PINION_HOST_DEVICE inline Header new_header(uint64_t seed, uint64_t rows) {
  return {kMagic, PINION_HASH_LAYOUT_VERSION, seed, rows, rows, {}};
}

}  // namespace pinion::hash
