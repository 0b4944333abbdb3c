// Finds or adds each key with one memory access, and still numbers new keys in order.
//
// Keys go through in chunks, whose buckets stay cached. First each thread looks up the keys whose
// home it owns. A new key claims a slot, with the row that it would have if the whole chunk were
// new. Its real row follows from how many positions before its own made a claim, and the slots for
// which that differs are then corrected. Only after that does the header count the rows.
#include <pinion/threads.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstring>
#include <memory>
#include <numeric>
#include <span>
#include <vector>

#include "backend/hash/cpu_kernels.h"
#include "backend/hash/cpu_placement.h"

namespace pinion::hash {
namespace {

constexpr uint64_t kChunkKeysPerThread = 4096;
constexpr uint64_t kLargestChunk = 65536;

// A bitmap of the claims at 64 positions, and the number of claims at earlier positions.
struct Block {
  uint64_t claims;
  uint64_t before;
};

struct Claim {
  uint32_t bucket;
  uint16_t position;
  uint16_t slot;
};

template <class T>
std::unique_ptr<T[]> uninitialised(uint64_t count) {
  return std::make_unique_for_overwrite<T[]>(count);
}

// One thread's results for a chunk. No other thread writes to it, so there is no false sharing.
struct alignas(kLineBytes) Notes {
  explicit Notes(uint64_t chunk)
      : results(uninitialised<uint32_t>(chunk)),
        claimed(uninitialised<uint64_t>((chunk + 63) / 64)),
        blocks(uninitialised<Block>((chunk + 63) / 64)),
        claims(uninitialised<Claim>(chunk)),
        spills(uninitialised<Entry>(chunk)) {}

  std::unique_ptr<uint32_t[]> results;  // by position: the slot's row; 0 for other threads' keys
  std::unique_ptr<uint64_t[]> claimed;  // a bit for each position
  std::unique_ptr<Block[]> blocks;      // the claims of all threads
  std::unique_ptr<Claim[]> claims;
  std::unique_ptr<Entry[]> spills;
  uint64_t claim_count = 0;
  uint64_t spill_count = 0;
};

struct Claimer : Placer {
  uint32_t first_row;  // a slot that holds this or more is a claim
  uint32_t* results;
  uint64_t* claimed;
  Claim* next_claim;

  template <class Matcher>
  bool place(Entry entry) {
    Bucket& bucket = buckets[entry.bucket];
    const uint64_t key = keys[entry.position];
    const uint32_t state = bucket.state;
    if (const uint32_t slots = Matcher::match(bucket, key) & state) {
      results[entry.position] = bucket.rows[std::countr_zero(slots)];
      return true;
    }
    const uint32_t slot = free_slot(bucket, state, key);
    if (slot == kSlots) [[unlikely]] {
      return false;
    }
    store_relaxed(bucket.keys[slot], key);
    store_relaxed(bucket.rows[slot], first_row + entry.position);
    store_release(bucket.state, state | slot_bits(slot));
    results[entry.position] = first_row + entry.position;
    claimed[entry.position / 64] |= uint64_t{1} << (entry.position % 64);
    *next_claim++ = {.bucket = entry.bucket,
                     .position = static_cast<uint16_t>(entry.position),
                     .slot = static_cast<uint16_t>(slot)};
    return true;
  }
};

// Prefaults the pages. During a chunk, one thread's page fault would stall all the threads.
void touch_pages(std::span<int64_t> memory, const PinionThreads& threads) {
  constexpr uint64_t kPage = 4096 / sizeof(int64_t);
  Partition(threads, memory.size(), 512 * kPage).run([&](int32_t, uint64_t begin, uint64_t end) {
    for (uint64_t i = begin; i < end; i += kPage) {
      memory[i] = 0;
    }
  });
}

class Inserter {
 public:
  Inserter(const Insert& insert, const PinionThreads& threads, VectorPath path)
      : insert_(insert),
        header_(*static_cast<Header*>(insert.table)),
        path_(path),
        partition_(partition_buckets(threads, insert.bucket_count, insert.count)),
        chunk_(std::min({insert.count, kChunkKeysPerThread * partition_.parts(), kLargestChunk})) {
    notes_.reserve(partition_.parts());
    for (int32_t part = 0; part < partition_.parts(); ++part) {
      notes_.emplace_back(chunk_);
    }
  }

  uint64_t run() {
    for (; first_ < insert_.count; first_ += count_) {
      count_ = std::min(chunk_, insert_.count - first_);
      in_parallel([&]<class Matcher>(Matcher, int32_t part, uint64_t begin, uint64_t end) {
        claim<Matcher>(notes_[part], begin, end);
      });
      for (Notes& notes : notes_) {
        claim_for_spills(notes);
      }
      uint64_t added = 0;
      for (const Notes& notes : notes_) {
        added += notes.claim_count;
      }
      in_parallel([&](auto, int32_t part, uint64_t, uint64_t) { settle(part, added == count_); });
      added_ += added;
      store_release(header_.rows, header_.rows + added);
      store_release(header_.size, header_.size + added);
    }
    return added_;
  }

 private:
  template <class Body>
  void in_parallel(const Body& body) {
    partition_.run([&](int32_t part, uint64_t begin, uint64_t end) {
      run_on(path_, [&](auto matcher) { body(matcher, part, begin, end); });
    });
  }

  Claimer claimer(Notes& notes) const {
    return {{buckets_of(insert_.table), insert_.bucket_count, header_.seed, insert_.keys + first_,
             count_},
            static_cast<uint32_t>(header_.rows),
            notes.results.get(),
            notes.claimed.get(),
            notes.claims.get() + notes.claim_count};
  }

  template <class Matcher>
  void claim(Notes& notes, uint64_t begin, uint64_t end) const {
    std::fill_n(notes.results.get(), count_, 0);
    std::fill_n(notes.claimed.get(), (count_ + 63) / 64, 0);
    notes.claim_count = notes.spill_count = 0;
    const Claimer done = place_own<Matcher>(claimer(notes), begin, end, [&](Entry entry) {
      notes.spills[notes.spill_count++] = entry;
    });
    notes.claim_count = done.next_claim - notes.claims.get();
  }

  void claim_for_spills(Notes& notes) const {
    Claimer placer = claimer(notes);
    place_spilled(placer, std::span(notes.spills.get(), notes.spill_count));
    notes.claim_count = placer.next_claim - notes.claims.get();
  }

  void merge_claims(Block* blocks) const {
    uint64_t before = 0;
    for (uint64_t i = 0; i < (count_ + 63) / 64; ++i) {
      uint64_t claims = 0;
      for (const Notes& notes : notes_) {
        claims |= notes.claimed[i];
      }
      blocks[i] = {.claims = claims, .before = before};
      before += std::popcount(claims);
    }
  }

  // The number of new keys in the chunk before `position`.
  static uint32_t rank(const Block* blocks, uint32_t position) {
    const Block& block = blocks[position / 64];
    return static_cast<uint32_t>(block.before) +
           std::popcount(block.claims & ((uint64_t{1} << (position % 64)) - 1));
  }

  void correct_rows(const Notes& notes) const {
    const auto first_row = static_cast<uint32_t>(header_.rows);
    Bucket* buckets = buckets_of(insert_.table);
    const Block* blocks = notes.blocks.get();
    const Claim* claims = notes.claims.get();
    const uint64_t end = notes.claim_count;
    for (uint64_t i = 0; i < end; ++i) {
      __builtin_prefetch(buckets + claims[std::min(i + kPrefetchDistance, end - 1)].bucket, 1);
      const Claim claim = claims[i];
      store_relaxed(buckets[claim.bucket].rows[claim.slot],
                    first_row + rank(blocks, claim.position));
    }
  }

  // Writes the results for 64 positions.
  void report(const Block* blocks, uint64_t block) const {
    const auto first_row = static_cast<uint32_t>(header_.rows);
    const uint64_t begin = block * 64;
    const uint64_t count = std::min<uint64_t>(64, count_ - begin);
    int64_t* rows = insert_.rows + first_ + begin;
    const uint64_t size = insert_.item_bytes;
    const auto* from = static_cast<const std::byte*>(insert_.items) + ((first_ + begin) * size);
    auto* to = static_cast<std::byte*>(insert_.added) + ((added_ + blocks[block].before) * size);
    if (blocks[block].claims == UINT64_MAX) {
      std::iota(rows, rows + 64, first_row + blocks[block].before);
      std::memcpy(to, from, 64 * size);
      return;
    }
    std::array<uint32_t, 64> held{};
    for (const Notes& notes : notes_) {
      const uint32_t* results = notes.results.get() + begin;
      for (uint64_t i = 0; i < count; ++i) {
        held[i] |= results[i];
      }
    }
    for (uint64_t i = 0; i < count; ++i) {
      const uint32_t known = std::min(held[i], first_row);
      rows[i] = known + rank(blocks, held[i] - known);
    }
    for (uint64_t bits = blocks[block].claims; bits != 0; bits &= bits - 1, to += size) {
      const std::byte* item = from + (std::countr_zero(bits) * size);
      if (size == sizeof(uint64_t)) {
        std::memcpy(to, item, sizeof(uint64_t));
      } else {
        std::memcpy(to, item, size);
      }
    }
  }

  void settle(int32_t part, bool all_new) const {
    const Notes& notes = notes_[part];
    merge_claims(notes.blocks.get());
    if (!all_new) {
      correct_rows(notes);
    }
    const uint64_t blocks = (count_ + 63) / 64;
    for (uint64_t i = blocks * part / notes_.size(); i < blocks * (part + 1) / notes_.size(); ++i) {
      report(notes.blocks.get(), i);
    }
  }

  const Insert insert_;
  Header& header_;
  const VectorPath path_;
  const Partition partition_;
  const uint64_t chunk_;
  std::vector<Notes> notes_;  // all memory is allocated first, so that nothing can fail later
  uint64_t first_ = 0;        // of the current chunk
  uint64_t count_ = 0;
  uint64_t added_ = 0;
};

}  // namespace

uint64_t cpu_insert(const Insert& insert, const PinionThreads& threads, VectorPath path) {
  const Header& header = *static_cast<const Header*>(insert.table);
  check_capacity(header.rows + insert.count, insert.bucket_count);
  if (header.size != header.rows) {
    throw std::invalid_argument("an erased slot would be taken for a claim");
  }
  touch_pages(std::span(insert.rows, insert.count), threads);
  return Inserter(insert, threads, path).run();
}

}  // namespace pinion::hash
