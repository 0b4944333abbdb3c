#include <pinion/threads.hpp>

#include <atomic>

#include "backend/hash/cpu_kernels.h"
#include "backend/hash/probe.h"

namespace pinion::hash {

void cpu_erase(const PinionHashUpdate& update, const PinionThreads& threads) {
  constexpr uint64_t kKeysPerThread = 1024;
  constexpr uint64_t kPrefetchDistance = 32;
  Header& header = *static_cast<Header*>(update.table);
  const uint64_t seed = header.seed;
  std::atomic<uint64_t> total = 0;
  Partition(threads, update.count, kKeysPerThread).run([&](int32_t, uint64_t begin, uint64_t end) {
    uint64_t erased = 0;
    for (uint64_t i = begin; i < end; ++i) {
      if (i + kPrefetchDistance < end) {
        const uint64_t hash = hash_key(update.keys[i + kPrefetchDistance], seed);
        const uint64_t home = home_bucket(hash, update.bucket_count);
        __builtin_prefetch(buckets_of(update.table) + home, 1);
        __builtin_prefetch(buckets_of(update.table) + next_bucket(home, update.bucket_count), 1);
      }
      erased += erase_pair(update, i) ? 1 : 0;
    }
    total += erased;
  });
  store_release(header.size, header.size - total);
}

}  // namespace pinion::hash
