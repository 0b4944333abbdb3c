// Queries go through in batches that stay in the L1 cache. A batch is probed in rounds, one bucket
// for each query a round, so that no branch depends on a cache miss and many misses overlap.
#include <pinion/threads.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "backend/hash/cpu_kernels.h"
#include "backend/hash/layout.h"

namespace pinion::hash {
namespace {

constexpr uint64_t kBatch = 1024;
constexpr uint64_t kPrefetchDistance = 32;
// The least work that pays for another thread, in cache lines touched.
constexpr uint64_t kLinesPerThread = 4096;

struct Probe {
  uint32_t bucket;
  uint32_t overflow_bit;
};

class Finder {
 public:
  // Answers the queries in [begin, end), one batch for each call of next_batch().
  Finder(const PinionHashLookup& lookup, uint64_t begin, uint64_t end)
      : buckets_(buckets_of(lookup.table)),
        bucket_count_(lookup.bucket_count),
        row_count_(lookup.row_count),
        seed_(static_cast<const Header*>(lookup.table)->seed),
        queries_(lookup.queries + begin),
        remaining_(end - begin) {
    for (uint64_t i = 0; i < std::min(remaining_, kPrefetchDistance); ++i) {
      aim(i);
    }
  }

  template <class Matcher>
  void next_batch(int64_t* rows, uint64_t count) {
    uint64_t open = 0;
    for (uint64_t i = 0; i < count; ++i) {
      if (i + kPrefetchDistance < remaining_) {
        aim(i + kPrefetchDistance);
      }
      open_[open] = static_cast<uint16_t>(i);
      open += probe<Matcher>(i, rows);
    }
    // The bound matters only to a damaged table.
    for (uint64_t round = 1; open > 0 && round < bucket_count_; ++round) {
      open = probe_next_buckets<Matcher>(rows, open);
    }
    queries_ += count;
    remaining_ -= count;
    std::copy_n(probes_.begin() + count, std::min(remaining_, kPrefetchDistance), probes_.begin());
  }

 private:
  void aim(uint64_t i) {
    const uint64_t hash = hash_key(queries_[i], seed_);
    const uint64_t home = home_bucket(hash, bucket_count_);
    __builtin_prefetch(buckets_ + home);
    probes_[i] = {.bucket = static_cast<uint32_t>(home), .overflow_bit = overflow_bit(hash)};
  }

  // Writes the query's row or -1. Returns 1 if the next bucket may still hold its key, else 0.
  template <class Matcher>
  uint64_t probe(uint64_t i, int64_t* rows) const {
    const Bucket& bucket = buckets_[probes_[i].bucket];
    const uint32_t slots = Matcher::match(bucket, queries_[i]);
    const uint64_t row = bucket.rows[std::countr_zero(slots | (1U << (kSlots - 1)))];
    const uint64_t miss = static_cast<uint64_t>(slots == 0) | static_cast<uint64_t>(row >= row_count_);
    rows[i] = static_cast<int64_t>(row | -miss);
    return miss & static_cast<uint64_t>((bucket.state & probes_[i].overflow_bit) != 0);
  }

  template <class Matcher>
  uint64_t probe_next_buckets(int64_t* rows, uint64_t open) {
    for (uint64_t k = 0; k < open; ++k) {
      uint32_t& bucket = probes_[open_[k]].bucket;
      bucket = static_cast<uint32_t>(next_bucket(bucket, bucket_count_));
      __builtin_prefetch(buckets_ + bucket);
    }
    uint64_t still_open = 0;
    for (uint64_t k = 0; k < open; ++k) {
      const uint16_t i = open_[k];
      open_[still_open] = i;
      still_open += probe<Matcher>(i, rows);
    }
    return still_open;
  }

  const Bucket* buckets_;
  uint64_t bucket_count_;
  uint64_t row_count_;
  uint64_t seed_;
  const uint64_t* queries_;  // of the current batch and after
  uint64_t remaining_;
  std::array<Probe, kBatch + kPrefetchDistance> probes_;
  std::array<uint16_t, kBatch> open_;  // queries of this batch that need another bucket
};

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
void lookup_part(const PinionHashLookup& lookup, uint64_t begin, uint64_t end) {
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
    if (lookup.out != nullptr) {
      gather(lookup, rows, first, count);
    }
  }
}

}  // namespace

void cpu_lookup(const PinionHashLookup& lookup, const PinionThreads& threads, VectorPath path) {
  const uint64_t lines = 1 + (lookup.out != nullptr ? lookup.row_bytes / kLineBytes : 0);
  const uint64_t grain = std::max<uint64_t>(kLinesPerThread / lines, 1);
  Partition(threads, lookup.count, grain).run([&](int32_t, uint64_t begin, uint64_t end) {
    run_on(path, [&]<class Matcher>(Matcher) { lookup_part<Matcher>(lookup, begin, end); });
  });
}

}  // namespace pinion::hash
