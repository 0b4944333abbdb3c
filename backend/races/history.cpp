#include "backend/races/history.h"

#include <algorithm>
#include <tuple>

namespace pinion::races {
namespace {

constexpr size_t kMostRaces = 10;
constexpr size_t kLeastPruned = 16;

}  // namespace

History::Block& History::block_of(const Allocation& allocation) {
  auto found = blocks_.find(allocation.address);
  if (found == blocks_.end()) {
    Block block{.owner = allocation.owner,
                .recorded = {allocation.recorded.begin(), allocation.recorded.end()}};
    found = blocks_.emplace(allocation.address, std::move(block)).first;
  }
  return found->second;
}

void History::access(const Allocation& allocation, const Region& region, const Access& access) {
  const bool on_host = access.stream == kHostStream;
  if (on_host && !blocks_.contains(allocation.address)) {
    return;
  }
  check_early_frees(access.stream);
  Block& block = block_of(allocation);
  const bool raced =
      check(block, region, access, allocation.pinned ? Race::Kind::kPinned : Race::Kind::kDevice);
  if (allocation.pinned && access.writes) {
    const auto overwritten = [&](const Upload& upload) { return upload.source.overlaps(region); };
    if (raced) {
      std::erase_if(uploads_, overwritten);
    } else {
      settle_uploads(access, overwritten);
    }
  }
  if (on_host) {  // not recorded: work queued later is ordered after it
    return;
  }
  if (allocation.pinned && !access.writes) {
    watch(allocation, region, access);
  }
  remember(block, region, access);
}

bool History::check(Block& block, const Region& region, const Access& access, Race::Kind kind) {
  std::erase_if(block.lanes, [&](const auto& entry) {
    return ordering_.follows(kHostStream, {entry.first, entry.second.latest});
  });
  for (const auto& [stream, lane] : block.lanes) {
    if (ordering_.follows(access.stream, {stream, lane.latest})) {
      continue;
    }
    for (const auto& [key, use] : lane.uses) {
      if ((access.writes || use.access.writes) &&
          !ordering_.follows(access.stream, {stream, use.tick}) && key.first.overlaps(region)) {
        report(kind, use.access, access);
        return true;
      }
    }
  }
  return false;
}

void History::remember(Block& block, const Region& region, const Access& access) {
  Lane& lane = block.lanes[access.stream];
  lane.latest = ordering_.now(access.stream).tick;
  lane.uses.insert_or_assign({region, access.writes}, Use{.tick = lane.latest, .access = access});
  if (lane.uses.size() > std::max(lane.prune_at, kLeastPruned)) {
    std::erase_if(lane.uses, [&](const auto& entry) {
      return ordering_.follows(kHostStream, {access.stream, entry.second.tick});
    });
    lane.prune_at = 2 * lane.uses.size();
  }
}

void History::watch(const Allocation& allocation, const Region& region, const Access& access) {
  // While a download may be writing the region, its contents depend on timing.
  for (const auto& [stream, lane] : block_of(allocation).lanes) {
    for (const auto& [key, use] : lane.uses) {
      if (use.access.writes && !ordering_.follows(kHostStream, {stream, use.tick}) &&
          key.first.overlaps(region)) {
        return;
      }
    }
  }
  settle_uploads(access, [&](const Upload& upload) {
    return upload.source == region && upload.moment.stream == access.stream;
  });
  uploads_.push_back({.address = allocation.address,
                      .source = region,
                      .moment = ordering_.now(access.stream),
                      .access = access,
                      .fingerprint = region.fingerprint()});
}

template <class Select>
void History::settle_uploads(const Access& now, const Select& select) {
  std::erase_if(uploads_, [&](const Upload& upload) {
    if (!select(upload)) {
      return false;
    }
    if (upload.source.fingerprint() != upload.fingerprint) {
      report(Race::Kind::kChanged, upload.access, now);
    }
    return true;
  });
}

void History::verify_uploads(const Access& now, bool all) {
  settle_uploads(now, [&](const Upload& upload) {
    return all || ordering_.follows(kHostStream, upload.moment);
  });
}

void History::record_stream(const Allocation& allocation, StreamId stream) {
  block_of(allocation).recorded.insert(stream);
}

bool History::release_if_safe(const void* address) {
  const auto found = blocks_.find(address);
  if (found == blocks_.end()) {
    return true;
  }
  const Block& block = found->second;
  const bool safe = std::ranges::all_of(block.lanes, [&](const auto& entry) {
    return ordering_.follows(block.owner, {entry.first, entry.second.latest});
  });
  if (safe) {
    blocks_.erase(found);
  }
  return safe;
}

void History::release(const void* address, const Access& now, const std::optional<Region>& part) {
  const auto found = blocks_.find(address);
  if (found == blocks_.end()) {
    return;
  }
  settle_uploads(now, [&](const Upload& upload) {
    return upload.address == address && (!part || upload.source.overlaps(*part));
  });
  Block& block = found->second;
  for (auto& [stream, lane] : block.lanes) {
    if (part) {
      std::erase_if(lane.uses,
                    [&](const auto& entry) { return entry.first.first.overlaps(*part); });
    } else if (block.owner != kHostStream && !block.recorded.contains(stream) &&
               !ordering_.follows(block.owner, {stream, lane.latest})) {
      const auto last = std::ranges::max_element(
          lane.uses, {}, [](const auto& entry) { return entry.second.tick; });
      Access freeing = now;
      freeing.stream = block.owner;
      // A prefetcher may wait for its consumer before each batch, in place of record_stream().
      if (!ordering_.has_waited(block.owner, stream)) {
        report(Race::Kind::kFreed, last->second.access, freeing);
      } else if (EarlyFree& latest = early_frees_[{block.owner, stream}];
                 latest.moment.tick < lane.latest) {
        latest = {.moment = {stream, lane.latest}, .use = last->second.access, .freeing = freeing};
      }
    }
  }
  if (!part) {
    blocks_.erase(found);
  }
}

void History::check_early_frees(StreamId owner) {
  std::erase_if(early_frees_, [&](const auto& entry) {
    const auto& [moment, use, freeing] = entry.second;
    if (freeing.stream == owner && !ordering_.follows(owner, moment)) {
      report(Race::Kind::kFreed, use, freeing);
    }
    return freeing.stream == owner;
  });
}

void History::report(Race::Kind kind, const Access& earlier, const Access& later) {
  const auto repeats = [&](const Race& race) {
    return std::tie(race.kind, race.earlier.site, race.later.site) ==
           std::tie(kind, earlier.site, later.site);
  };
  if (races_.size() < kMostRaces && std::ranges::none_of(races_, repeats)) {
    races_.push_back({.kind = kind, .earlier = earlier, .later = later});
  }
}

size_t History::size() const {
  size_t count = uploads_.size();
  for (const auto& [address, block] : blocks_) {
    for (const auto& [stream, lane] : block.lanes) {
      count += lane.uses.size();
    }
  }
  return count;
}

}  // namespace pinion::races
