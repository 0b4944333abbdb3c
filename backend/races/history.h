// The accesses that streams may still be making, and the races between them and new ones.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "backend/races/ordering.h"
#include "backend/races/region.h"

namespace pinion::races {

struct Access {
  StreamId stream;  // or kHostStream
  bool writes;
  std::string action;  // such as an operator's name
  std::string site;    // where the program did it
};

struct Race {
  enum class Kind : uint8_t { kDevice, kPinned, kChanged, kFreed };
  Kind kind;
  Access earlier;
  Access later;  // for kChanged, where it was detected; for kFreed, the free on the owning stream
};

// One allocation. All memory outside the pools may share the null address.
struct Allocation {
  const void* address = nullptr;
  bool pinned = false;
  StreamId owner = kHostStream;      // the stream that reuses it once freed, or else the host
  std::vector<StreamId> recorded{};  // streams that its reuse already waits for
};

// Not thread-safe.
class History {
 public:
  Ordering& ordering() { return ordering_; }

  void access(const Allocation& allocation, const Region& region, const Access& access);
  // Makes the allocation's reuse wait for the stream.
  void record_stream(const Allocation& allocation, StreamId stream);

  // Checks that the sources of finished uploads, or of all uploads, are unchanged. Call it after
  // every host wait, because from then on the host may legally overwrite those sources.
  void verify_uploads(const Access& now, bool all = false);

  // Releases the memory only if no race is possible, so that the caller need not look up the site.
  bool release_if_safe(const void* address);
  // The memory is about to be freed. With a region, only that part of it.
  void release(const void* address, const Access& now, const std::optional<Region>& part = {});

  // The first few races, without duplicates. A caller may remove those that it has reported.
  std::vector<Race>& races() { return races_; }
  // How many accesses are remembered.
  [[nodiscard]] size_t size() const;

 private:
  struct Use {
    uint64_t tick;
    Access access;
  };
  // One stream's latest read and write of each region.
  struct Lane {
    std::map<std::pair<Region, bool>, Use> uses;
    uint64_t latest = 0;
    size_t prune_at = 0;
  };
  struct Block {
    StreamId owner;
    std::set<StreamId> recorded;
    std::map<StreamId, Lane> lanes{};
  };
  // Catches writes that no operator makes, as through NumPy.
  struct Upload {
    const void* address;
    Region source;
    Moment moment;
    Access access;
    uint64_t fingerprint;
  };

  // Memory that was freed while another stream was using it. The owning stream must wait for the
  // other one before it does any more work.
  struct EarlyFree {
    Moment moment;
    Access use;
    Access freeing;
  };

  Block& block_of(const Allocation& allocation);
  bool check(Block& block, const Region& region, const Access& access, Race::Kind kind);
  void remember(Block& block, const Region& region, const Access& access);
  void watch(const Allocation& allocation, const Region& region, const Access& access);
  template <class Select>
  void settle_uploads(const Access& now, const Select& select);
  void check_early_frees(StreamId owner);
  void report(Race::Kind kind, const Access& earlier, const Access& later);

  Ordering ordering_;
  std::unordered_map<const void*, Block> blocks_;
  std::vector<Upload> uploads_;
  std::map<std::pair<StreamId, StreamId>, EarlyFree> early_frees_;  // by owner and user
  std::vector<Race> races_;
};

}  // namespace pinion::races
