/* The format of a hash table, for the kernels of the hash extension.
 *
 * This header compiles as C99, C++, CUDA and OpenCL C 1.2. In OpenCL C it includes nothing, so its
 * text can be put before a kernel's, and its pointers are to global memory.
 *
 * A table is 64-byte lines: a PinionHashHeader, and then `bucket_count` PinionHashBuckets. Numbers
 * are little-endian. The format is the same on every device and in saved files.
 *
 * - Finding. A word is in its home bucket or the first later one that was not full, wrapping round.
 *   A search ends at a bucket that lacks the word's overflow bit. A zeroed bucket is empty, and no
 *   word is reserved. Several slots may hold one word, as different strings may have one hash.
 * - Adding. A word takes the first slot that is not taken, and sets its overflow bit in each full
 *   bucket that it passes. But if an erased slot on its way holds that word, it gets that slot.
 * - Erasing clears only the slot's live bit, which leaves a tombstone. Each key that is added uses
 *   up a row, so a table's limit on rows also bounds its taken slots.
 * - If lookups run during changes, a writer sets the live bit last, with release order, and a
 *   reader loads the state first, with acquire order. Or a driver may serialise the two.
 */
#ifndef PINION_HASH_LAYOUT_H
#define PINION_HASH_LAYOUT_H

#if defined(__OPENCL_VERSION__) || defined(__OPENCL_C_VERSION__)
#define PINION_HASH_OPENCL
#define PINION_HASH_GLOBAL __global
typedef uint PinionU32;
typedef ulong PinionU64;
typedef long PinionI64;
#else
#include <stdint.h>
#define PINION_HASH_GLOBAL
typedef uint32_t PinionU32;
typedef uint64_t PinionU64;
typedef int64_t PinionI64;
#endif

#if defined(__CUDACC__)
#define PINION_HASH_FUNCTION __host__ __device__ inline
#elif defined(__cplusplus)
#define PINION_HASH_FUNCTION inline
#else
#define PINION_HASH_FUNCTION static inline
#endif

#define PINION_HASH_LAYOUT_VERSION 1
#define PINION_HASH_MAGIC 0x54484E4F494E4950 /* "PINIONHT" */
#define PINION_HASH_LINE_BYTES 64U
#define PINION_HASH_SLOTS 5U
#define PINION_HASH_MAX_KEYS 0xFFFFFFFFU
/* The most buckets that a search reads. Only a damaged table comes near it. */
#define PINION_HASH_MAX_PROBES(bucket_count) ((bucket_count) < 8193 ? (bucket_count) : 8193)

/* The parts of PinionHashBucket.state. */
#define PINION_HASH_LIVE_BITS 0x1FU
#define PINION_HASH_TAKEN_SHIFT 8U
#define PINION_HASH_OVERFLOW_BITS 0xFFFF0000U

/* The buckets of a table with capacity for `keys` rows. The maximum load factor is 0.65: 19.7 bytes
 * a key, with about 7% of keys outside their home bucket. */
#define PINION_HASH_BUCKETS_FOR(keys) (((PinionU64)(keys) * 4 / 13) + 1)

typedef struct PinionHashHeader {
  PinionU64 magic;       /* PINION_HASH_MAGIC */
  PinionU64 version;     /* PINION_HASH_LAYOUT_VERSION */
  PinionU64 seed;        /* for pinion_hash_key() */
  PinionU64 rows;        /* given out so far; at most PINION_HASH_MAX_KEYS */
  PinionU64 size;        /* rows that are not erased */
  PinionU64 reserved[3]; /* zero */
} PinionHashHeader;

typedef struct PinionHashBucket {
  PinionU64 keys[PINION_HASH_SLOTS]; /* the words */
  PinionU32 rows[PINION_HASH_SLOTS];
  /* Bits 0 to 4: the live slots. Bits 8 to 12: the slots taken, live or erased, from the first on.
   * Bits 16 to 31: the overflow bit of every word that found this bucket full, so that most misses
   * end here even when it is full. The other bits are zero. */
  PinionU32 state;
} PinionHashBucket;

/* The high half of the 128-bit product, and the exclusive or of both halves. OpenCL compilers for
 * GPUs may announce 128-bit integers that they cannot translate. */
#if defined(__SIZEOF_INT128__) && \
    (!defined(PINION_HASH_OPENCL) || defined(__x86_64__) || defined(__aarch64__))
PINION_HASH_FUNCTION PinionU64 pinion_hash_multiply_high(PinionU64 a, PinionU64 b) {
  return (PinionU64)(((__uint128_t)a * b) >> 64U);
}

PINION_HASH_FUNCTION PinionU64 pinion_hash_multiply_and_fold(PinionU64 a, PinionU64 b) {
  const __uint128_t product = (__uint128_t)a * b;
  return (PinionU64)product ^ (PinionU64)(product >> 64U);
}
#else
PINION_HASH_FUNCTION PinionU64 pinion_hash_multiply_high(PinionU64 a, PinionU64 b) {
#ifdef PINION_HASH_OPENCL
  return mul_hi(a, b);
#else
  const PinionU64 low = (a & 0xFFFFFFFFU) * (b & 0xFFFFFFFFU);
  const PinionU64 first = ((a >> 32U) * (b & 0xFFFFFFFFU)) + (low >> 32U);
  const PinionU64 second = ((a & 0xFFFFFFFFU) * (b >> 32U)) + (first & 0xFFFFFFFFU);
  return ((a >> 32U) * (b >> 32U)) + (first >> 32U) + (second >> 32U);
#endif
}

PINION_HASH_FUNCTION PinionU64 pinion_hash_multiply_and_fold(PinionU64 a, PinionU64 b) {
  return (a * b) ^ pinion_hash_multiply_high(a, b);
}
#endif

/* Folding mixes the word's high bits into the low ones. The second product then mixes every bit
 * into the high bits, which choose the home bucket. Evenly spaced words need that to spread. */
PINION_HASH_FUNCTION PinionU64 pinion_hash_key(PinionU64 word, PinionU64 seed) {
  return pinion_hash_multiply_and_fold(word ^ seed, 0x9E3779B97F4A7C15U) * 0xD1342543DE82EF95U;
}

PINION_HASH_FUNCTION PinionU64 pinion_hash_home_bucket(PinionU64 hash, PinionU64 bucket_count) {
  return pinion_hash_multiply_high(hash, bucket_count);
}

PINION_HASH_FUNCTION PinionU64 pinion_hash_next_bucket(PinionU64 bucket, PinionU64 bucket_count) {
  return bucket + 1 == bucket_count ? 0 : bucket + 1;
}

/* Drawn from bits below those that choose the home bucket, even in the largest table. */
PINION_HASH_FUNCTION PinionU32 pinion_hash_overflow_bit(PinionU64 hash) {
  return 0x10000U << ((hash >> 24U) & 15U);
}

/* One bit for each taken slot, from bit 0. */
PINION_HASH_FUNCTION PinionU32 pinion_hash_taken_slots(PinionU32 state) {
  return (state >> PINION_HASH_TAKEN_SHIFT) & PINION_HASH_LIVE_BITS;
}

/* The state bits of a slot that is taken and live. */
PINION_HASH_FUNCTION PinionU32 pinion_hash_slot_bits(PinionU32 slot) {
  return (1U | (1U << PINION_HASH_TAKEN_SHIFT)) << slot;
}

/* The word's row, or -1. Nothing may change the table meanwhile. The table may be damaged: a row
 * that is not below `row_count` does not count, and the search visits no bucket twice. */
PINION_HASH_FUNCTION PinionI64 pinion_hash_find(const PINION_HASH_GLOBAL void* table,
                                                PinionU64 bucket_count, PinionU64 row_count,
                                                PinionU64 word) {
  const PINION_HASH_GLOBAL PinionHashHeader* header =
      (const PINION_HASH_GLOBAL PinionHashHeader*)table;
  const PinionU64 hash = pinion_hash_key(word, header->seed);
  PinionU64 index = pinion_hash_home_bucket(hash, bucket_count);
  for (PinionU64 visited = 0; visited < PINION_HASH_MAX_PROBES(bucket_count); ++visited) {
    const PINION_HASH_GLOBAL PinionHashBucket* bucket =
        (const PINION_HASH_GLOBAL PinionHashBucket*)table + 1 + index;
    for (PinionU32 slot = 0; slot < PINION_HASH_SLOTS; ++slot) {
      if (((bucket->state >> slot) & 1U) != 0 && bucket->keys[slot] == word &&
          bucket->rows[slot] < row_count) {
        return bucket->rows[slot];
      }
    }
    if ((bucket->state & pinion_hash_overflow_bit(hash)) == 0) {
      break;
    }
    index = pinion_hash_next_bucket(index, bucket_count);
  }
  return -1;
}

#endif /* PINION_HASH_LAYOUT_H */
