// Numbers many distinct keys without a large table, and so without a cache miss for each key.
//
// The keys are partitioned by hash into groups that fit the cache, keeping their order. A small
// table then finds each key's first position within its group. Replaying the partition brings those
// back in the keys' order, and a key's row is the number of first positions before its own.
#include <pinion/threads.hpp>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstring>
#include <memory>
#include <numeric>
#include <tuple>
#include <utility>
#include <vector>

#include "backend/hash/cpu_kernels.h"

namespace pinion::hash {
namespace {

constexpr uint64_t kKeysPerGroup = 8192;
constexpr uint64_t kMostGroups = 512;  // more streams of writes would overflow the TLB
constexpr uint64_t kBlock = 64;        // positions, each with a bit of one word

class Numbering {
 public:
  Numbering(const Unique& unique, const PinionThreads& threads)
      : unique_(unique),
        threads_(threads),
        groups_(std::clamp<uint64_t>(unique.count / kKeysPerGroup, 1, kMostGroups)),
        blocks_((unique.count + kBlock - 1) / kBlock),
        partition_(threads, blocks_, kKeysPerGroup / kBlock),
        starts_((groups_ * partition_.parts()) + 1),
        is_first_(blocks_),
        firsts_before_(blocks_) {}

  uint64_t run() {
    partition_keys();
    if (find_first_positions()) {
      return number_keys();
    }
    for_own_keys([&](int32_t, uint64_t begin, uint64_t end) {
      std::iota(unique_.rows + begin, unique_.rows + end, begin);
      copy_items(begin, begin, end - begin);
    });
    return unique_.count;
  }

 private:
  using Cursors = std::array<uint64_t, kMostGroups>;

  template <class Body>
  void for_own_keys(const Body& body) const {
    partition_.run([&](int32_t part, uint64_t begin, uint64_t end) {
      body(part, begin * kBlock, std::min(end * kBlock, unique_.count));
    });
  }

  // Calls visit(position, index) with each key's index in the partitioned order.
  template <class Visit>
  Cursors walk(int32_t part, uint64_t begin, uint64_t end, const Visit& visit) const {
    Cursors cursors{};
    const auto [keys, seed, groups] = std::tuple(unique_.keys, unique_.seed, groups_);
    for (uint64_t group = 0; group < groups; ++group) {
      cursors[group] = starts_[(group * partition_.parts()) + part];
    }
    for (uint64_t i = begin; i < end; ++i) {
      visit(i, cursors[home_bucket(hash_key(keys[i], seed), groups)]++);
    }
    return cursors;
  }

  // The `rows` output is not needed yet, so it temporarily stores the partitioned keys.
  [[nodiscard]] uint64_t* grouped() const { return reinterpret_cast<uint64_t*>(unique_.rows); }

  void partition_keys() {
    for_own_keys([&](int32_t part, uint64_t begin, uint64_t end) {
      const Cursors counts = walk(part, begin, end, [](uint64_t, uint64_t) {});
      for (uint64_t group = 0; group < groups_; ++group) {
        starts_[(group * partition_.parts()) + part] = counts[group];
      }
      // Prefaults the pages, as threads that fault on the same page would wait for each other.
      for (uint64_t i = begin; i < end; i += 512) {
        grouped()[i] = unique_.scratch[i] = 0;
      }
    });
    std::exclusive_scan(starts_.begin(), starts_.end(), starts_.begin(), uint64_t{0});
    for_own_keys([&](int32_t part, uint64_t begin, uint64_t end) {
      walk(part, begin, end,
           [to = grouped(), positions = unique_.scratch, keys = unique_.keys](uint64_t i,
                                                                              uint64_t index) {
             __builtin_prefetch(to + index + 8, 1);
             __builtin_prefetch(positions + index + 16, 1);
             to[index] = keys[i];
             positions[index] = static_cast<uint32_t>(i);
           });
    });
  }

  [[nodiscard]] uint64_t start_of(uint64_t group) const {
    return starts_[group * partition_.parts()];
  }

  [[nodiscard]] uint64_t slots_for(uint64_t group) const {
    return std::bit_ceil(3 * (start_of(group + 1) - start_of(group)));
  }

  // Replaces each duplicate's position by that of its first occurrence. Returns false if there is
  // no duplicate.
  bool find_first_positions() const {
    uint64_t most_slots = 0;
    for (uint64_t group = 0; group < groups_; ++group) {
      most_slots = std::max(most_slots, slots_for(group));
    }
    const Partition by_group(threads_, groups_, 1);
    std::vector<std::unique_ptr<uint32_t[]>> tables(by_group.parts());
    for (auto& table : tables) {
      table = std::make_unique_for_overwrite<uint32_t[]>(most_slots);
    }
    std::atomic<uint64_t> next_group = 0;
    std::atomic<bool> has_duplicates = false;
    by_group.run([&](int32_t part, uint64_t, uint64_t) {
      for (uint64_t group = next_group++; group < groups_; group = next_group++) {
        if (resolve_group(group, tables[part].get())) {
          has_duplicates = true;
        }
      }
    });
    return has_duplicates;
  }

  // A slot holds one more than a key's index in the group, or 0.
  bool resolve_group(uint64_t group, uint32_t* table) const {
    const uint64_t* keys = grouped() + start_of(group);
    uint32_t* positions = unique_.scratch + start_of(group);
    const uint64_t count = start_of(group + 1) - start_of(group);
    const auto [mask, seed] = std::pair(slots_for(group) - 1, unique_.seed);
    std::fill_n(table, mask + 1, 0);
    bool has_duplicates = false;
    for (uint64_t i = 0; i < count; ++i) {
      uint64_t slot = (hash_key(keys[i], seed) >> 20U) & mask;  // below the group's hash bits
      while (table[slot] != 0 && keys[table[slot] - 1] != keys[i]) {
        slot = (slot + 1) & mask;
      }
      if (table[slot] == 0) {
        table[slot] = static_cast<uint32_t>(i + 1);
      } else {
        positions[i] = positions[table[slot] - 1];
        has_duplicates = true;
      }
    }
    return has_duplicates;
  }

  uint64_t number_keys() {
    int64_t* rows = unique_.rows;
    for_own_keys([&](int32_t part, uint64_t begin, uint64_t end) {
      walk(
          part, begin, end,
          [rows, positions = unique_.scratch, bits = is_first_.data()](uint64_t i, uint64_t index) {
            __builtin_prefetch(positions + index + 16);
            rows[i] = positions[index];
            bits[i / kBlock] |= static_cast<uint64_t>(positions[index] == i) << (i % kBlock);
          });
    });
    uint64_t distinct = 0;
    for (uint64_t block = 0; block < blocks_; ++block) {
      firsts_before_[block] = std::exchange(distinct, distinct + std::popcount(is_first_[block]));
    }
    for_own_keys([&](int32_t, uint64_t begin, uint64_t end) {
      run_on(best_vector_path(), [&](auto) { rank_own_keys(begin, end); });  // for popcnt
    });
    return distinct;
  }

  void rank_own_keys(uint64_t begin, uint64_t end) const {
    for (uint64_t i = begin; i < end; ++i) {
      const auto first = static_cast<uint64_t>(unique_.rows[i]);
      const uint64_t earlier = is_first_[first / kBlock] & ((uint64_t{1} << (first % kBlock)) - 1);
      unique_.rows[i] =
          static_cast<int64_t>(firsts_before_[first / kBlock] + std::popcount(earlier));
    }
    for (uint64_t block = begin / kBlock; block * kBlock < end; ++block) {
      uint64_t row = firsts_before_[block];
      for (uint64_t bits = is_first_[block]; bits != 0; bits &= bits - 1) {
        copy_items(row++, (block * kBlock) + std::countr_zero(bits), 1);
      }
    }
  }

  void copy_items(uint64_t row, uint64_t position, uint64_t count) const {
    const uint64_t size = unique_.item_bytes;
    auto* to = static_cast<std::byte*>(unique_.distinct) + (row * size);
    const auto* from = static_cast<const std::byte*>(unique_.items) + (position * size);
    if (count * size == sizeof(uint64_t)) {
      std::memcpy(to, from, sizeof(uint64_t));
    } else {
      std::memcpy(to, from, count * size);
    }
  }

  const Unique unique_;
  const PinionThreads& threads_;
  const uint64_t groups_;
  const uint64_t blocks_;
  const Partition partition_;       // of the blocks
  std::vector<uint64_t> starts_;    // by group, and within that by thread
  std::vector<uint64_t> is_first_;  // by block
  std::vector<uint64_t> firsts_before_;
};

}  // namespace

uint64_t cpu_unique_few(const Unique& unique) {
  const auto [keys, count, seed, rows, scratch, items, distinct, item_bytes] = unique;
  // Whether a key is new is unpredictable, so that has no branch. Only a collision has, and the
  // table is sparse.
  const uint64_t bits = std::bit_width((2 * count) + std::min<uint64_t>(6 * count, 1U << 15U) + 1);
  std::vector<uint32_t> slots(uint64_t{1} << bits);  // a number plus 1, or 0
  const auto words = std::make_unique_for_overwrite<uint64_t[]>(count + 1);
  const auto firsts = std::make_unique_for_overwrite<uint32_t[]>(count + 1);
  uint32_t next = 1;
  for (uint64_t i = 0; i < count; ++i) {
    const uint64_t key = words[next] = keys[i];
    firsts[next] = static_cast<uint32_t>(i);
    for (uint64_t slot = hash_key(key, seed) >> (64 - bits);;
         slot = (slot + 1) & (slots.size() - 1)) {
      const uint32_t is_new = slots[slot] == 0 ? 1 : 0;
      if (const uint32_t number = slots[slot] | (next & -is_new); words[number] == key) [[likely]] {
        slots[slot] = number;
        rows[i] = number - 1;
        next += is_new;
        break;
      }
    }
  }
  const auto copy = [&, to = static_cast<std::byte*>(distinct),
                     from = static_cast<const std::byte*>(items)](auto bytes) {
    for (uint32_t number = 1; number < next; ++number) {
      std::memcpy(to + ((number - 1) * bytes), from + (firsts[number] * bytes), bytes);
    }
  };
  item_bytes == sizeof(uint64_t) ? copy(std::integral_constant<size_t, sizeof(uint64_t)>())
                                 : copy(item_bytes);
  return next - 1;
}

uint64_t cpu_unique(const Unique& unique, const PinionThreads& threads) {
  return unique.count > 0 ? Numbering(unique, threads).run() : 0;
}

}  // namespace pinion::hash
