// What the hash table is measured against, for hash_table.py to call. Lookups run on PyTorch's
// threads, as Pinion's do.
#include <pinion/threads.hpp>

#include <cstdint>

#include "backend/hash/layout.h"
#include "backend/torch/threads.h"

#if __has_include(<boost/unordered/unordered_flat_map.hpp>)
#include <boost/unordered/unordered_flat_map.hpp>
#define PINION_HAVE_BOOST
#endif

namespace {

template <class Body>
void in_parallel(uint64_t count, const Body& body) {
  pinion::Partition(pinion::torch_threads(), count, 1024)
      .run([&](int32_t, uint64_t begin, uint64_t end) { body(begin, end); });
}

}  // namespace

extern "C" {

// The floor for any hash table: one prefetched read of a random cache line for each query.
void random_reads(const int64_t* lines, uint64_t line_count, const uint64_t* random, uint64_t count,
                  int64_t* out) {
  constexpr uint64_t kAhead = 32;
  in_parallel(count, [=](uint64_t begin, uint64_t end) {
    const auto line = [=](uint64_t i) {
      return lines + (8 * pinion::hash::multiply_high(random[i], line_count));
    };
    for (uint64_t i = begin; i < end; ++i) {
      if (i + kAhead < end) {
        __builtin_prefetch(line(i + kAhead));
      }
      out[i] = *line(i);
    }
  });
}

#ifdef PINION_HAVE_BOOST
using BoostMap = boost::unordered_flat_map<int64_t, int64_t>;

// On one thread: the map cannot be filled from several.
BoostMap* boost_build(const int64_t* keys, int64_t count) {
  auto* map = new BoostMap;
  map->reserve(count);
  for (int64_t row = 0; row < count; ++row) {
    map->emplace(keys[row], row);
  }
  return map;
}

void boost_find(const BoostMap* map, const int64_t* queries, uint64_t count, int64_t* rows) {
  in_parallel(count, [=](uint64_t begin, uint64_t end) {
    for (uint64_t i = begin; i < end; ++i) {
      const auto found = map->find(queries[i]);
      rows[i] = found == map->end() ? -1 : found->second;
    }
  });
}

void boost_free(BoostMap* map) {
  delete map;
}
#endif
}
