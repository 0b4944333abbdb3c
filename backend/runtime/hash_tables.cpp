#include "backend/runtime/hash_tables.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "backend/hash/cpu_kernels.h"
#include "backend/hash/layout.h"
#include "backend/runtime/transfers.h"

namespace pinion {
namespace {

// A copy is taken to cost as much to start as 64 more lines do to move.
constexpr uint64_t kLinesPerCopy = 64;

template <class T>
std::vector<T> download(const Stream& stream, const void* from, size_t count) {
  std::vector<T> host(count);
  stream.copy_now(PINION_COPY_TO_HOST, host.data(), from, count * sizeof(T));
  return host;
}

int64_t build_on_host(const Runtime& runtime, const Stream& stream, PinionHashBuild build) {
  const auto keys = download<uint64_t>(stream, build.keys, build.count);
  std::vector<hash::Bucket> lines(1 + build.bucket_count);
  void* table = std::exchange(build.table, lines.data());
  build.keys = keys.data();
  const int64_t duplicate = hash::cpu_build(build, runtime.threads());
  stream.copy_now(PINION_COPY_TO_DEVICE, table, lines.data(), lines.size() * hash::kLineBytes);
  return duplicate;
}

// Downloads only the buckets that the key may be in.
int64_t probe_remotely(const Stream& stream, const PinionHashLookup& lookup, uint64_t seed,
                       uint64_t key) {
  const uint64_t hash = hash::hash_key(key, seed);
  uint64_t index = hash::home_bucket(hash, lookup.bucket_count);
  for (uint64_t probes = 0; probes < lookup.bucket_count; ++probes) {
    hash::Bucket bucket{};
    stream.copy_now(PINION_COPY_TO_HOST, &bucket, hash::buckets_of(lookup.table) + index,
                    sizeof(bucket));
    if (const uint32_t slots = hash::matching_slots(bucket, key)) {
      const uint32_t row = bucket.rows[std::countr_zero(slots)];
      return row < lookup.row_count ? int64_t{row} : -1;
    }
    if ((bucket.state & hash::overflow_bit(hash)) == 0) {
      break;
    }
    index = hash::next_bucket(index, lookup.bucket_count);
  }
  return -1;
}

std::vector<int64_t> find_on_host(const Runtime& runtime, const Stream& stream,
                                  const PinionHashLookup& lookup) {
  const auto queries = download<uint64_t>(stream, lookup.queries, lookup.count);
  std::vector<int64_t> rows(lookup.count);
  if (lookup.count < lookup.bucket_count / kLinesPerCopy) {
    const uint64_t seed = download<hash::Header>(stream, lookup.table, 1)[0].seed;
    std::ranges::transform(queries, rows.begin(),
                           [&](uint64_t key) { return probe_remotely(stream, lookup, seed, key); });
  } else {
    const auto lines = download<hash::Bucket>(stream, lookup.table, 1 + lookup.bucket_count);
    PinionHashLookup on_host = lookup;
    on_host.table = lines.data();
    on_host.queries = queries.data();
    on_host.rows = rows.data();
    on_host.valid = nullptr;
    on_host.out = nullptr;
    hash::cpu_lookup(on_host, runtime.threads());
  }
  if (lookup.valid != nullptr) {
    std::ranges::transform(rows, download<uint8_t>(stream, lookup.valid, lookup.count),
                           rows.begin(),
                           [](int64_t row, uint8_t valid) { return valid != 0 ? row : -1; });
  }
  return rows;
}

// The values stay on the device.
void look_up_on_host(Runtime& runtime, const Stream& stream, const PinionHashLookup& lookup) {
  const std::vector<int64_t> rows = find_on_host(runtime, stream, lookup);
  if (lookup.rows != nullptr) {
    stream.copy_now(PINION_COPY_TO_DEVICE, lookup.rows, rows.data(), rows.size() * sizeof(int64_t));
  }
  if (lookup.out == nullptr) {
    return;
  }
  if (std::ranges::find(rows, -1) != rows.end()) {
    fill(stream, lookup.out, lookup.count * lookup.row_bytes, lookup.fill);
  }
  move_rows(runtime.device(stream.device()), stream, RowMove::kGather,
            {.struct_size = sizeof(PinionRows),
             .table = const_cast<void*>(lookup.values),
             .row_count = lookup.row_count,
             .row_bytes = lookup.row_bytes,
             .row_stride = lookup.row_stride,
             .indices = rows.data(),
             .count = lookup.count,
             .packed = lookup.out});
}

}  // namespace

int64_t build_table(Runtime& runtime, const Stream& stream, const PinionHashBuild& build) {
  if (const PinionHashExtension* extension = runtime.hash_extension()) {
    int64_t duplicate = -1;
    stream.driver().check(extension->build(stream.device(), stream.handle(), &build, &duplicate),
                          "hash build");
    return duplicate;
  }
  if (!runtime.device(stream.device()).cpu_addressable()) {
    return build_on_host(runtime, stream, build);
  }
  stream.synchronize();
  return hash::cpu_build(build, runtime.threads());
}

void look_up(Runtime& runtime, const Stream& stream, const PinionHashLookup& lookup) {
  if (lookup.count == 0) {
    return;
  }
  if (const PinionHashExtension* extension = runtime.hash_extension()) {
    stream.driver().check(extension->lookup(stream.device(), stream.handle(), &lookup),
                          "hash lookup");
  } else if (!runtime.device(stream.device()).cpu_addressable()) {
    look_up_on_host(runtime, stream, lookup);
  } else {
    stream.synchronize();
    hash::cpu_lookup(lookup, runtime.threads());
  }
}

}  // namespace pinion
