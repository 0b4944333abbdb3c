// Splits memory segments into blocks and coalesces free ones. It does no locking or fencing.
#pragma once

#include <pinion/memory_source.h>

#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

namespace pinion {

// One allocation from a MemorySource. Its blocks all serve one stream, so reuse needs no wait.
struct Segment {
  std::byte* address;
  size_t size;
  StreamId stream;
  bool small;  // holds small blocks only, so that none keeps a large segment from being freed
};

struct Block {
  enum class State : uint8_t {
    kIdle,
    kLive,
    kPending,  // freed, but another stream may still use it
    kRecent,   // free, but not yet joined with its neighbours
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
  BlockMap() { recent_.reserve(kRecentBlocks); }

  // Adds a segment as one idle block.
  void add(const Segment& segment);

  // Allocates a block of exactly `size` from the best-fitting free block; null if none fits.
  Block* take(size_t size, StreamId stream, bool small);

  // Frees the block, which invalidates the reference.
  void give_back(Block& block);

  // The live block that holds `address`, or null.
  Block* find_live(const void* address);

  // Copies of all blocks, in the order of their addresses.
  std::vector<Block> all();

  // The segments that are wholly free.
  std::vector<Segment> idle_segments();

  // Removes a segment that idle_segments() returned.
  void remove(const Segment& segment);

 private:
  // Programs repeat the same sizes, so the last few freed blocks are left uncoalesced. They are
  // coalesced before any request that they cannot serve, so they never make the pool grow.
  static constexpr size_t kRecentBlocks = 16;

  struct IdleKey {
    StreamId stream;
    bool small;
    size_t size;
    const std::byte* address;

    auto operator<=>(const IdleKey&) const = default;
  };
  using Blocks = std::map<const std::byte*, Block>;
  using Idle = std::map<IdleKey, Blocks::iterator>;

  static IdleKey key_of(const Block& block);
  void insert_idle(Blocks::iterator hint, const Block& block);
  void list_idle(Blocks::iterator place);
  void join(Block& block);
  void join_recent();

  Blocks blocks_;  // every block, by address
  Idle idle_;
  std::vector<Block*> recent_;

  // The last node extracted from each map, reused to save the next insertion an allocation.
  Blocks::node_type spare_block_;
  Idle::node_type spare_idle_;
};

}  // namespace pinion
