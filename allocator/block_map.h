// Cuts segments of memory into blocks and joins them again. Knows nothing of locks or fences.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "allocator/memory_source.h"

namespace pinion {

// One piece from a MemorySource. All its blocks serve one stream, so reuse needs no waiting.
struct Segment {
  std::byte* address;
  size_t size;
  StreamId stream;
  bool small;  // small blocks are kept apart, so that one cannot hold a large segment hostage
};

struct Block {
  enum class State : uint8_t {
    kIdle,
    kLive,
    kPending,  // freed, but another stream may still use it
  };

  Segment segment;
  std::byte* address;
  size_t size;
  State state = State::kIdle;
  size_t requested = 0;
  std::vector<StreamId> users{};  // streams, other than the segment's, to wait for before reuse
};

class BlockMap {
 public:
  // Adds a segment as one idle block.
  void add(const Segment& segment);

  // Makes a live block of exactly `size` from the tightest idle one; null if none fits.
  Block* take(size_t size, StreamId stream, bool small);

  // Makes the block idle and joins it with idle neighbours, which invalidates the reference.
  void give_back(Block& block);

  // The live block that holds `address`, or null.
  Block* find_live(const void* address);

  // The segments that are one idle block.
  [[nodiscard]] std::vector<Segment> idle_segments() const;

  // Forgets one of idle_segments().
  void remove(const Segment& segment);

 private:
  using IdleKey = std::tuple<StreamId, bool, size_t, std::byte*>;

  static IdleKey key_of(const Block& block) {
    return {block.segment.stream, block.segment.small, block.size, block.address};
  }

  std::map<const std::byte*, Block> blocks_;  // every block, by address
  std::set<IdleKey> idle_;
};

}  // namespace pinion
