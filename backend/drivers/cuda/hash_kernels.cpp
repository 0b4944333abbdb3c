// The hash extension: one thread for each key, with atomic updates where the CPU's threads own
// ranges of buckets.
#include <cstddef>

#include "backend/drivers/cuda/find.h"
#include "backend/drivers/cuda/functions.h"
#include "backend/drivers/cuda/kernel_parts.h"
#include "backend/hash/probe.h"

namespace pinion::drivers::cuda {
namespace {

using namespace hash;

constexpr auto kRelaxed = order::memory_order_relaxed;

PINION_HOST_DEVICE Header& header_of(void* table) {
  return *static_cast<Header*>(table);
}

template <class T>
PINION_HOST_DEVICE T lower_to(T& field, T value) {
  T seen = load_relaxed(field);
  while (value < seen && !AtomicRef<T>(field).compare_exchange_weak(seen, value, kRelaxed)) {
  }
  return seen;
}

// Calls try_bucket(bucket) from the word's home on, until it returns true. Each bucket that it
// passes remembers so.
template <class TryBucket>
PINION_HOST_DEVICE void settle(void* table, uint64_t bucket_count, uint64_t word,
                               const TryBucket& try_bucket) {
  const uint64_t hash = hash_key(word, header_of(table).seed);
  uint64_t index = home_bucket(hash, bucket_count);
  for (uint64_t probes = 0; probes < bucket_count; ++probes) {
    Bucket& bucket = buckets_of(table)[index];
    if (try_bucket(bucket)) {
      return;
    }
    if ((load_relaxed(bucket.state) & overflow_bit(hash)) == 0) {
      AtomicRef<uint32_t>(bucket.state).fetch_or(overflow_bit(hash), kRelaxed);
    }
    index = next_bucket(index, bucket_count);
  }
}

// Takes a new slot, without looking for the word.
PINION_HOST_DEVICE void place(void* table, uint64_t bucket_count, uint64_t word, uint32_t row) {
  settle(table, bucket_count, word, [&](Bucket& bucket) {
    const AtomicRef<uint32_t> state(bucket.state);
    for (uint32_t slot = 0, seen = state.load(kRelaxed); slot < kSlots; ++slot) {
      const uint32_t taken = 1U << (kTakenShift + slot);
      if ((seen & taken) == 0) {
        seen = state.fetch_or(taken, kRelaxed);
      }
      if ((seen & taken) == 0) {
        store_relaxed(bucket.keys[slot], word);
        store_relaxed(bucket.rows[slot], row);
        state.fetch_or(1U << slot, order::memory_order_release);
        return true;
      }
    }
    return false;
  });
}

struct WriteHeader {
  void* table;
  Header header;

  PINION_HOST_DEVICE void operator()(uint64_t /*only*/) const { header_of(table) = header; }
};

// A build's first pass. A slot holds only a position, plus one, so one atomic claims it, and equal
// keys meet there whatever their order. The header's first spare word collects the first repeat.
struct ClaimSlot {
  PinionHashBuild build;

  PINION_HOST_DEVICE void operator()(uint64_t position) const {
    const uint64_t word = build.keys[position];
    const auto own = static_cast<uint32_t>(position + 1);
    settle(build.table, build.bucket_count, word, [&](Bucket& bucket) {
      for (uint32_t& slot : bucket.rows) {
        uint32_t held = load_relaxed(slot);
        if (held == 0 && AtomicRef<uint32_t>(slot).compare_exchange_strong(held, own, kRelaxed)) {
          return true;
        }
        if (build.keys[held - 1] == word) {
          const uint32_t other = lower_to(slot, own);
          lower_to<uint64_t>(header_of(build.table).reserved[0], (other > own ? other : own) - 1);
          return true;
        }
      }
      return false;
    });
  }
};

struct FinishBucket {
  PinionHashBuild build;

  PINION_HOST_DEVICE void operator()(uint64_t index) const {
    Bucket& bucket = buckets_of(build.table)[index];
    uint32_t state = bucket.state;
    for (uint32_t slot = 0; slot < kSlots; ++slot) {
      if (bucket.rows[slot] != 0) {
        bucket.keys[slot] = build.keys[--bucket.rows[slot]];
        state |= slot_bits(slot);
      }
    }
    bucket.state = state;
  }
};

struct FinishHeader {
  void* table;
  Header header;
  int64_t* duplicate;

  PINION_HOST_DEVICE void operator()(uint64_t /*only*/) const {
    *duplicate = static_cast<int64_t>(header_of(table).reserved[0]);
    header_of(table) = header;
  }
};

// Each lane of a warp finds one query's row. Then all lanes copy those rows together.
struct GatherRows {
  // Enough warps to fill the largest GPUs. A smaller batch gives each warp fewer queries.
  static constexpr uint64_t kWantedWarps = 16384;

  GatherRows(const PinionHashLookup& request, RowLanes row_lanes)
      : lookup(request), lanes(row_lanes), fill(as_pattern(request.fill)) {
    while (per_warp > (kWarpLanes >> lanes.shift) && warps() < kWantedWarps) {
      per_warp /= 2;
    }
  }

  [[nodiscard]] uint64_t warps() const { return (lookup.count + per_warp - 1) / per_warp; }

  [[nodiscard]] PINION_HOST_DEVICE int64_t prepare(uint64_t warp, uint32_t lane) const {
    const uint64_t i = (warp * per_warp) + lane;
    if (lane >= per_warp || i >= lookup.count) {
      return -1;
    }
    const int64_t row = find_row_quickly(lookup, i);
    if (lookup.rows != nullptr) {
      lookup.rows[i] = row;
    }
    return row;
  }

  template <class RowOf>
  PINION_HOST_DEVICE void finish(uint64_t warp, uint32_t lane, const RowOf& row_of) const {
    const auto* values = static_cast<const std::byte*>(lookup.values);
    for (uint32_t done = 0; done < per_warp; done += kWarpLanes >> lanes.shift) {
      const uint32_t finder = done + (lane >> lanes.shift);
      const int64_t row = row_of(finder);
      if (const uint64_t i = (warp * per_warp) + finder; i < lookup.count) {
        lanes.write(lane, static_cast<std::byte*>(lookup.out) + (i * lookup.row_bytes),
                    row >= 0 ? values + (row * lookup.row_stride) : nullptr, fill);
      }
    }
  }

  PinionHashLookup lookup;
  RowLanes lanes;
  Bytes16 fill;
  uint32_t per_warp = kWarpLanes;  // a multiple of the rows that a warp copies at once
};

PINION_HOST_DEVICE bool has_erased(void* table) {
  return header_of(table).size != header_of(table).rows;
}

// An append's first pass, apart from the second because a slot that is being filled would look
// erased. New rows are beyond the header's count, so of two equal words only one gets the slot.
struct ReviveSlot {
  PinionHashUpdate update;

  PINION_HOST_DEVICE void operator()(uint64_t i) const {
    if (!has_erased(update.table)) {
      return;
    }
    const uint64_t word = update.keys[i];
    settle(update.table, update.bucket_count, word, [&](Bucket& bucket) {
      const uint32_t state = load_relaxed(bucket.state);
      const uint32_t erased = slots_with(bucket, word) & taken_slots(state) & ~state;
      for (uint32_t slot = 0; slot < kSlots; ++slot) {
        uint32_t row = load_relaxed(bucket.rows[slot]);
        if (((erased >> slot) & 1U) != 0 && row < header_of(update.table).rows &&
            AtomicRef<uint32_t>(bucket.rows[slot])
                .compare_exchange_strong(row, appended_row(update, i), kRelaxed)) {
          AtomicRef<uint32_t>(bucket.state).fetch_or(1U << slot, order::memory_order_release);
          return true;
        }
      }
      return taken_slots(state) != kAllSlots;
    });
  }
};

struct AppendKey {
  PinionHashUpdate update;

  PINION_HOST_DEVICE void operator()(uint64_t i) const {
    const uint32_t row = appended_row(update, i);
    const bool revived =
        has_erased(update.table) &&
        probe([&](uint64_t index) -> const Bucket& { return buckets_of(update.table)[index]; },
              update.bucket_count, header_of(update.table).seed, update.keys[i],
              [&](const Bucket& bucket, uint32_t slot) { return bucket.rows[slot] == row; });
    if (!revived) {
      place(update.table, update.bucket_count, update.keys[i], row);
    }
  }
};

struct CountAppended {
  PinionHashUpdate update;

  PINION_HOST_DEVICE void operator()(uint64_t /*only*/) const {
    Header& header = header_of(update.table);
    store_release(header.rows, update.row_end);
    store_release(header.size, header.size + update.count);
  }
};

struct EraseKey {
  PinionHashUpdate update;

  PINION_HOST_DEVICE void operator()(uint64_t i) const {
    if (erase_pair(update, i)) {
      AtomicRef<uint64_t>(header_of(update.table).size).fetch_sub(1, kRelaxed);
    }
  }
};

struct MoveSlot {
  PinionHashRehash rehash;

  PINION_HOST_DEVICE void operator()(uint64_t item) const {
    const Bucket& bucket = buckets_of(rehash.from)[item / kSlots];
    if (const uint64_t slot = item % kSlots; ((bucket.state >> slot) & 1U) != 0) {
      place(rehash.table, rehash.bucket_count, bucket.keys[slot], bucket.rows[slot]);
    }
  }
};

void clear_buckets(void* table, uint64_t bucket_count, cudaStream_t queue) {
  check(cudaMemsetAsync(buckets_of(table), 0, bucket_count * sizeof(Bucket), queue),
        "cudaMemsetAsync");
}

PinionStatus build(int32_t device, PinionStream* stream, const PinionHashBuild* request,
                   int64_t* duplicate) {
  return on_stream(device, stream, [&](cudaStream_t queue) {
    const Reply reply;
    const Header header = new_header(request->seed, request->count);
    Header collecting = header;
    collecting.reserved[0] = UINT64_MAX;  // which is -1
    clear_buckets(request->table, request->bucket_count, queue);
    launch(queue, 1, WriteHeader{request->table, collecting});
    launch(queue, request->count, ClaimSlot{*request});
    launch(queue, request->count > 0 ? request->bucket_count : 0, FinishBucket{*request});
    launch(queue, 1, FinishHeader{request->table, header, reply.address()});
    check(cudaStreamSynchronize(queue), "cudaStreamSynchronize");
    *duplicate = *reply.address();
  });
}

PinionStatus lookup(int32_t device, PinionStream* stream, const PinionHashLookup* request) {
  return on_stream(device, stream, [&](cudaStream_t queue) {
    if (request->out == nullptr) {
      launch(queue, request->rows != nullptr ? request->count : 0, FindRow{*request});
      return;
    }
    const RowLanes lanes(request->row_bytes,
                         bits_of(request->out) | bits_of(request->values) | request->row_stride);
    if (const GatherRows kernel(*request, lanes); kernel.warps() > 0) {
      check(launch_warps(queue, kernel.warps(), kernel), "launching a kernel");
    }
  });
}

PinionStatus append(int32_t device, PinionStream* stream, const PinionHashUpdate* request) {
  return on_stream(device, stream, [&](cudaStream_t queue) {
    launch(queue, request->count, ReviveSlot{*request});
    launch(queue, request->count, AppendKey{*request});
    launch(queue, 1, CountAppended{*request});
  });
}

PinionStatus erase(int32_t device, PinionStream* stream, const PinionHashUpdate* request) {
  return on_stream(device, stream,
                   [&](cudaStream_t queue) { launch(queue, request->count, EraseKey{*request}); });
}

PinionStatus rehash(int32_t device, PinionStream* stream, const PinionHashRehash* request) {
  return on_stream(device, stream, [&](cudaStream_t queue) {
    check(cudaMemcpyAsync(request->table, request->from, sizeof(Header), cudaMemcpyDeviceToDevice,
                          queue),
          "cudaMemcpyAsync");
    clear_buckets(request->table, request->bucket_count, queue);
    launch(queue, request->from_bucket_count * kSlots, MoveSlot{*request});
  });
}

}  // namespace

const PinionHashExtension& hash_extension() {
  static constexpr PinionHashExtension kExtension{.struct_size = sizeof(PinionHashExtension),
                                                  .layout_version = PINION_HASH_LAYOUT_VERSION,
                                                  .build = build,
                                                  .lookup = lookup,
                                                  .append = append,
                                                  .erase = erase,
                                                  .rehash = rehash};
  return kExtension;
}

}  // namespace pinion::drivers::cuda
