// Queries go through in batches that stay in the L1 cache. A batch is probed in rounds, one bucket
// for each query a round. The loop that reads buckets has no branch and no store address that
// depends on what it reads, so many cache misses overlap; a later, vector loop decides hit or miss.
#include <pinion/threads.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstring>

#include "backend/hash/cpu_kernels.h"
#include "backend/hash/probe.h"
#include "backend/hash/shared_work.h"

namespace pinion::hash {
namespace {

constexpr uint64_t kBatch = 1024;
constexpr uint64_t kPrefetchDistance = 48;
// The least work that pays for another thread, in cache lines touched.
constexpr uint64_t kLinesPerThread = 4096;

// Looks up the queries in [begin, end), one batch for each call of next_batch().
class Finder {
 public:
  Finder(const PinionHashLookup& lookup, uint64_t begin, uint64_t end)
      : search_{.buckets = buckets_of(lookup.table),
                .bucket_count = lookup.bucket_count,
                .seed = static_cast<const Header*>(lookup.table)->seed,
                .queries = lookup.queries + begin},
        row_count_(static_cast<uint32_t>(std::min(lookup.row_count, kMaxKeys))),
        remaining_(end - begin) {
    for (uint64_t i = 0; i < std::min(remaining_, kPrefetchDistance); ++i) {
      aim(search_, i);
    }
  }

  template <class Matcher>
  void next_batch(int64_t* rows, uint64_t count) {
    const uint64_t with_lookahead =
        std::min(count, remaining_ - std::min(remaining_, kPrefetchDistance));
    const Search search = search_;  // in registers, which the acquire loads do not invalidate
    uint64_t i = 0;
#pragma GCC unroll 2
    for (; i < with_lookahead; ++i) {
      aim(search, i + kPrefetchDistance);
      read_bucket<Matcher>(search, i);
    }
    for (; i < count; ++i) {
      read_bucket<Matcher>(search, i);
    }
    for (i = 0; i < count; ++i) {  // the compiler vectorises this
      unsettled_[i] = settle(i, rows);
    }
    uint64_t open = list_unsettled(count);
    // The bound matters only to a damaged table.
    for (uint64_t round = 1; open > 0 && round < PINION_HASH_MAX_PROBES(search_.bucket_count);
         ++round) {
      open = probe_next_buckets<Matcher>(rows, open);
    }
    search_.queries += count;
    remaining_ -= count;
    const uint64_t aimed = std::min(remaining_, kPrefetchDistance);
    std::copy_n(bucket_.begin() + count, aimed, bucket_.begin());
    std::copy_n(hash_.begin() + count, aimed, hash_.begin());
  }

 private:
  struct Search {
    const Bucket* buckets;
    uint64_t bucket_count;
    uint64_t seed;
    const uint64_t* queries;  // of the current batch and after
  };

  void aim(const Search& search, uint64_t i) {
    const uint64_t hash = hash_key(search.queries[i], search.seed);
    bucket_[i] = search.buckets + home_bucket(hash, search.bucket_count);
    hash_[i] = static_cast<uint32_t>(hash);
    __builtin_prefetch(bucket_[i]);
  }

  template <class Matcher>
  void read_bucket(const Search& search, uint64_t i) {
    const Bucket& bucket = *bucket_[i];
    const uint32_t state = load_acquire(bucket.state);
    const uint32_t slots = Matcher::match(bucket, search.queries[i]) & state;
    slots_[i] = slots;
    // `state` follows `rows` in memory, so a miss loads it as if it were rows[kSlots].
    const auto* words = reinterpret_cast<const uint32_t*>(
        reinterpret_cast<const std::byte*>(&bucket) + offsetof(Bucket, rows));
    word_[i] = load_relaxed(words[std::countr_zero(slots | (1U << kSlots))]);
  }

  // Writes the query's row or -1. Returns 1 if the next bucket may still hold its key, else 0.
  uint8_t settle(uint64_t i, int64_t* __restrict rows) const {
    const uint32_t miss = slots_[i] == 0 ? UINT32_MAX : 0;
    const uint32_t row = word_[i] | miss;
    rows[i] = static_cast<int64_t>(row | -static_cast<uint64_t>(row >= row_count_));
    return (word_[i] & miss & overflow_bit(hash_[i])) != 0 ? 1 : 0;
  }

  // Packs the flags 64 to a word, which costs one branch misprediction per word, not per flag.
  uint64_t list_unsettled(uint64_t count) {
    std::fill(unsettled_.begin() + count, unsettled_.begin() + ((count + 63) / 64 * 64), 0);
    uint64_t open = 0;
    for (uint64_t first = 0; first < count; first += 64) {
      uint64_t bits = 0;
      for (uint64_t offset = 0; offset < 64; offset += 8) {
        uint64_t flags = 0;
        std::memcpy(&flags, &unsettled_[first + offset], sizeof(flags));
        bits |= ((flags * 0x0102040810204080) >> 56U) << offset;
      }
      for (; bits != 0; bits &= bits - 1) {
        const uint64_t i = first + std::countr_zero(bits);
        advance(i);
        open_[open++] = static_cast<uint16_t>(i);
      }
    }
    return open;
  }

  void advance(uint64_t i) {
    bucket_[i] = search_.buckets + next_bucket(bucket_[i] - search_.buckets, search_.bucket_count);
    __builtin_prefetch(bucket_[i]);
  }

  template <class Matcher>
  uint64_t probe_next_buckets(int64_t* rows, uint64_t open) {
    for (uint64_t k = 0; k < open; ++k) {
      read_bucket<Matcher>(search_, open_[k]);
    }
    uint64_t still_open = 0;
    for (uint64_t k = 0; k < open; ++k) {
      const uint16_t i = open_[k];
      open_[still_open] = i;
      still_open += settle(i, rows);
    }
    for (uint64_t k = 0; k < still_open; ++k) {
      advance(open_[k]);
    }
    return still_open;
  }

  Search search_;
  uint32_t row_count_;
  uint64_t remaining_;

  // One entry per query of the batch. bucket_ and hash_ also cover the queries prefetched past it.
  std::array<const Bucket*, kBatch + kPrefetchDistance> bucket_;
  std::array<uint32_t, kBatch + kPrefetchDistance> hash_;  // the part that overflow_bit() reads
  std::array<uint32_t, kBatch> slots_;
  std::array<uint32_t, kBatch> word_;  // the row, or after a miss the bucket's state
  std::array<uint8_t, kBatch> unsettled_;

  std::array<uint16_t, kBatch> open_;  // the queries that need another bucket
};

// The rows were found by word alone. Where the strings differ, another slot may have the same word.
void confirm_texts(const PinionHashLookup& lookup, int64_t* rows, uint64_t first, uint64_t count) {
  constexpr uint64_t kStep = kPrefetchDistance / 2;
  const PinionHashText& keys = lookup.key_text;
  for (uint64_t i = 0; i < count + (2 * kStep); ++i) {
    if (i < count && rows[i] > 0) {
      __builtin_prefetch(keys.ends + rows[i] - 1);
      __builtin_prefetch(keys.ends + rows[i]);
    }
    if (const uint64_t k = i - kStep; k < count && rows[k] >= 0) {
      const Text text = text_at(keys, rows[k]);
      __builtin_prefetch(text.bytes);
      __builtin_prefetch(text.bytes + text.size);
    }
    if (const uint64_t k = i - (2 * kStep);
        k < count && rows[k] >= 0 &&
        text_at(keys, rows[k]) != text_at(lookup.query_text, first + k)) {
      rows[k] = find_row(lookup, first + k);
    }
  }
}

void fill_row(const PinionHashLookup& lookup, std::byte* row) {
  constexpr uint64_t kPattern = sizeof(lookup.fill);
  uint64_t done = 0;
  for (; done + kPattern <= lookup.row_bytes; done += kPattern) {
    std::memcpy(row + done, lookup.fill, kPattern);
  }
  std::memcpy(row + done, lookup.fill, lookup.row_bytes - done);
}

// kRowBytes is the row size where that is small and common, so that the copy is inlined; else 0.
template <uint64_t kRowBytes>
void copy_rows(const PinionHashLookup& lookup, const int64_t* rows, uint64_t count,
               std::byte* out) {
  const uint64_t row_bytes = kRowBytes != 0 ? kRowBytes : lookup.row_bytes;
  const uint64_t stride = lookup.row_stride;
  const auto* values = static_cast<const std::byte*>(lookup.values);
  // The hardware prefetcher takes over within a long row.
  const uint64_t prefetch_bytes = std::min(row_bytes, 8 * kLineBytes);
  const uint64_t distance = kPrefetchDistance / ((prefetch_bytes + kLineBytes - 1) / kLineBytes);
  for (uint64_t i = 0; i < count; ++i, out += row_bytes) {
    if (i + distance < count && rows[i + distance] >= 0) {
      const std::byte* ahead = values + (static_cast<uint64_t>(rows[i + distance]) * stride);
      for (uint64_t offset = 0; offset < prefetch_bytes; offset += kLineBytes) {
        __builtin_prefetch(ahead + offset);
      }
    }
    if (rows[i] >= 0) {
      std::memcpy(out, values + (static_cast<uint64_t>(rows[i]) * stride), row_bytes);
    } else {
      fill_row(lookup, out);
    }
  }
}

void gather(const PinionHashLookup& lookup, const int64_t* rows, uint64_t first, uint64_t count) {
  std::byte* out = static_cast<std::byte*>(lookup.out) + (first * lookup.row_bytes);
  switch (lookup.row_bytes) {
    case 0:
      break;
    case 4:
      copy_rows<4>(lookup, rows, count, out);
      break;
    case 8:
      copy_rows<8>(lookup, rows, count, out);
      break;
    default:
      copy_rows<0>(lookup, rows, count, out);
  }
}

template <class Matcher>
void lookup_part(const PinionHashLookup& lookup, uint64_t begin, uint64_t end,
                 const BatchUser* use) {
  Finder finder(lookup, begin, end);
  std::array<int64_t, kBatch> scratch;
  for (uint64_t first = begin; first < end; first += kBatch) {
    const uint64_t count = std::min(kBatch, end - first);
    int64_t* rows = lookup.rows != nullptr ? lookup.rows + first : scratch.data();
    finder.next_batch<Matcher>(rows, count);
    if (lookup.valid != nullptr) {
      for (uint64_t i = 0; i < count; ++i) {
        rows[i] = lookup.valid[first + i] != 0 ? rows[i] : -1;
      }
    }
    if (lookup.key_text.ends != nullptr) {
      confirm_texts(lookup, rows, first, count);
    }
    if (lookup.out != nullptr) {
      gather(lookup, rows, first, count);
    }
    if (use != nullptr) {
      (*use)(first, {rows, count});
    }
  }
}

void lookup_all(const PinionHashLookup& lookup, const PinionThreads& threads, uint64_t grain,
                VectorPath path, const BatchUser* use) {
  Partition(threads, lookup.count, grain).run([&](int32_t, uint64_t begin, uint64_t end) {
    run_on(path, [&]<class Matcher>(Matcher) { lookup_part<Matcher>(lookup, begin, end, use); });
  });
}

}  // namespace

void cpu_lookup(const PinionHashLookup& lookup, const PinionThreads& threads, VectorPath path) {
  const uint64_t lines = 1 + (lookup.out != nullptr ? lookup.row_bytes / kLineBytes : 0);
  lookup_all(lookup, threads, std::max<uint64_t>(kLinesPerThread / lines, 1), path, nullptr);
}

void cpu_lookup_many(std::span<const PinionHashLookup> lookups, const PinionThreads& threads) {
  // In a training step the threads are awake, and so are worth less work.
  SharedWork(threads, lookups, kLinesPerThread / 4, [](const PinionHashLookup& lookup) {
    return SharedWork::Size{lookup.count};
  }).run([&](const SharedWork::Piece& piece) {
    run_on(best_vector_path(), [&]<class Matcher>(Matcher) {
      lookup_part<Matcher>(lookups[piece.job], piece.begin, piece.end, nullptr);
    });
  });
}

void cpu_lookup_in_batches(const PinionHashLookup& lookup, const PinionThreads& threads,
                           uint64_t grain, const BatchUser& use) {
  lookup_all(lookup, threads, grain, best_vector_path(), &use);
}

}  // namespace pinion::hash
