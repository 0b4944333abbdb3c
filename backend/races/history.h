// The accesses that streams may still be making, and the races between them and new ones.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <unordered_map>
#include <utility>
#include <vector>

#include "backend/races/host_copies.h"
#include "backend/races/lane.h"
#include "backend/races/ordering.h"
#include "backend/races/region.h"
#include "backend/races/report.h"

namespace pinion::races {

// Blocks that can get each other's memory: those of one stream and one size class.
struct Cache {
  StreamId owner = kHostStream;  // the host, if the allocator orders their reuse by itself
  bool small = false;
  auto operator<=>(const Cache&) const = default;
};

// One allocation. All memory outside the pools may share the null address.
struct Allocation {
  const void* address = nullptr;
  std::optional<PinnedMemory> pinned{};
  Cache cache{};
  std::vector<StreamId> recorded{};  // streams that its reuse already waits for
};

// Not thread-safe.
class History {
 public:
  Ordering& ordering() { return ordering_; }
  // While they are muted, accesses and frees are not remembered either.
  Findings& findings() { return findings_; }
  HostCopies& copies() { return copies_; }

  // Whether an allocation starts here. Its address is then all that the other functions need.
  [[nodiscard]] bool knows(const void* address) const { return blocks_.contains(address); }

  void access(const Allocation& allocation, Footprint footprint, const Access& access);

  // Which freed block a new one gets depends on timing. So it is taken to have the memory of all.
  void allocate(const Allocation& allocation);
  // Makes the allocation's reuse wait for the stream.
  void record_stream(const Allocation& allocation, StreamId stream);
  // Whether release() needs a site, which takes time to find.
  [[nodiscard]] bool may_race_when_freed(const void* address) const;
  // The memory is about to be freed.
  void release(const void* address, const Site& site);
  // Reports the memory that has been used since the mark and freed, if it is not safe for the
  // owner's next allocation.
  void check_freed(StreamId owner, uint64_t mark, const Site& site);
  // Memory outside the pools is about to be unpinned.
  void unpin(const Region& region, const Site& site);

  // Call this after every wait of the host, which may use the finished copies' memory from then on.
  void end_finished_copies(const Site& site);

  // forget_since() drops the accesses after this call, and all freed memory.
  [[nodiscard]] uint64_t mark() const { return serial_; }
  void forget_since(uint64_t mark);

  // How many accesses are remembered.
  [[nodiscard]] size_t size() const;

 private:
  // A stream's last use of freed memory.
  struct Leftover {
    Use use;
    Site freed_at;
  };
  using Leftovers = std::shared_ptr<const std::vector<Leftover>>;  // one for each stream, or null
  struct Block {
    Cache cache;
    std::set<StreamId> recorded;
    Leftovers inherited{};
    std::map<StreamId, Lane> lanes{};
  };

  Block& block_of(const Allocation& allocation);
  bool follows(StreamId observer, const Use& use);
  bool check(Block& block, const Footprint& footprint, const Access& access, Race::Kind kind);
  void check_reuse(const Block& block, const Access& access);
  void note_host_memory(const Allocation& allocation, const Region& region, const Use& use,
                        bool raced);
  void leave(const Cache& cache, const Leftover& leftover);

  Ordering ordering_;
  Findings findings_;
  HostCopies copies_{findings_};
  std::unordered_map<const void*, Block> blocks_;
  std::map<Cache, Leftovers> freed_;
  uint64_t serial_ = 0;
};

}  // namespace pinion::races
