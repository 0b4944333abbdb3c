// Each thread owns a range of buckets, reads every key, and inserts those whose home it owns.
// Hashing a key once per thread costs far less than an atomic update or a partitioning pass, and
// needs no scratch memory.
#include <pinion/threads.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <new>
#include <stdexcept>
#include <vector>

#include "backend/hash/cpu_kernels.h"
#include "backend/hash/layout.h"

namespace pinion::hash {
namespace {

constexpr uint64_t kBatch = 2048;
constexpr uint64_t kPrefetchDistance = 32;
constexpr uint64_t kBucketsPerThread = 4096;
constexpr uint64_t kNoDuplicate = UINT64_MAX;

// A key on its way to a slot. Equal keys take the same way in the same order, so the first wins.
struct Entry {
  uint32_t position;
  uint32_t bucket;
};

struct PartResult {
  uint64_t duplicate = kNoDuplicate;
  std::vector<Entry> spilled;  // found no room before the end of the part
  bool out_of_memory = false;
};

// Returns false if the bucket is full, and the key must try the next one.
template <class Matcher>
bool place(const PinionHashBuild& build, Entry entry, uint64_t& duplicate) {
  Bucket& bucket = buckets_of(build.table)[entry.bucket];
  const uint64_t key = build.keys[entry.position];
  const uint32_t state = bucket.state;
  if (Matcher::match(bucket, key) != 0) [[unlikely]] {
    duplicate = std::min<uint64_t>(duplicate, entry.position);
    return true;
  }
  const auto slot = static_cast<uint32_t>(std::countr_one(state));
  if (slot == kSlots) [[unlikely]] {
    bucket.state = state | overflow_bit(hash_key(key, build.seed));
    return false;
  }
  bucket.keys[slot] = key;
  bucket.rows[slot] = entry.position;
  bucket.state = state | (1U << slot);
  return true;
}

// Tries each entry once. Those left over move to the front, aimed at their next bucket.
template <class Matcher>
uint64_t place_round(const PinionHashBuild& build, Entry* entries, uint64_t count, uint64_t end,
                     PartResult& result) {
  const Bucket* buckets = buckets_of(build.table);
  for (uint64_t i = 0; i < std::min(count, kPrefetchDistance); ++i) {
    __builtin_prefetch(buckets + entries[i].bucket, 1);
  }
  uint64_t left = 0;
  for (uint64_t i = 0; i < count; ++i) {
    if (i + kPrefetchDistance < count) {
      __builtin_prefetch(buckets + entries[i + kPrefetchDistance].bucket, 1);
    }
    Entry entry = entries[i];
    if (place<Matcher>(build, entry, result.duplicate)) {
      continue;
    }
    if (entry.bucket + 1 == end) {
      result.spilled.push_back(entry);
    } else {
      ++entry.bucket;
      entries[left++] = entry;
    }
  }
  return left;
}

template <class Matcher>
void build_part(const PinionHashBuild build, uint64_t begin, uint64_t end, PartResult& result) {
  std::memset(buckets_of(build.table) + begin, 0, (end - begin) * sizeof(Bucket));
  std::array<Entry, kBatch> entries;
  for (uint64_t position = 0; position < build.count;) {
    uint64_t count = 0;
    for (; position < build.count && count < kBatch; ++position) {
      const uint64_t home =
          home_bucket(hash_key(build.keys[position], build.seed), build.bucket_count);
      entries[count] = {.position = static_cast<uint32_t>(position),
                        .bucket = static_cast<uint32_t>(home)};
      count += static_cast<uint64_t>(home - begin < end - begin);
    }
    while (count > 0) {
      count = place_round<Matcher>(build, entries.data(), count, end, result);
    }
  }
}

}  // namespace

int64_t cpu_build(const PinionHashBuild& build, const PinionThreads& threads, VectorPath path) {
  if (build.count > kMaxKeys || build.bucket_count == 0 || build.bucket_count > UINT32_MAX ||
      build.count > build.bucket_count * kSlots) {
    throw std::invalid_argument("hash build: the keys do not fit the table");
  }
  *static_cast<Header*>(build.table) = {
      .magic = kMagic, .version = PINION_HASH_LAYOUT_VERSION, .seed = build.seed, .reserved = {}};

  const Partition partition(threads, build.bucket_count, kBucketsPerThread);
  std::vector<PartResult> results(partition.parts());
  partition.run([&](int32_t part, uint64_t begin, uint64_t end) {
    try {
      run_on(path, [&]<class Matcher>(Matcher) {
        build_part<Matcher>(build, begin, end, results[part]);
      });
    } catch (const std::bad_alloc&) {
      results[part].out_of_memory = true;
    }
  });

  uint64_t duplicate = kNoDuplicate;
  for (const PartResult& result : results) {
    if (result.out_of_memory) {
      throw std::bad_alloc();
    }
    duplicate = std::min(duplicate, result.duplicate);
    for (Entry entry : result.spilled) {
      do {
        entry.bucket = static_cast<uint32_t>(next_bucket(entry.bucket, build.bucket_count));
      } while (!place<PortableMatcher>(build, entry, duplicate));
    }
  }
  return duplicate == kNoDuplicate ? -1 : static_cast<int64_t>(duplicate);
}

}  // namespace pinion::hash
