#include "backend/races/history.h"

#include <algorithm>

namespace pinion::races {

using Copy = HostCopies::Copy;

History::Block& History::block_of(const Allocation& allocation) {
  auto found = blocks_.find(allocation.address);
  if (found == blocks_.end()) {
    Block block{.cache = allocation.cache,
                .recorded = {allocation.recorded.begin(), allocation.recorded.end()}};
    found = blocks_.emplace(allocation.address, std::move(block)).first;
  }
  return found->second;
}

bool History::follows(StreamId observer, const Use& use) {
  return ordering_.follows(observer, {use.access.stream, use.tick});
}

void History::access(const Allocation& allocation, Footprint footprint, const Access& access) {
  const bool on_host = access.stream == kHostStream;
  if (findings_.muted || (on_host && !blocks_.contains(allocation.address))) {
    return;
  }
  Block& block = block_of(allocation);
  const bool raced = check(block, footprint, access,
                           allocation.pinned ? Race::Kind::kPinned : Race::Kind::kDevice);
  if (access.writes && !raced) {
    check_reuse(block, access);
  }
  Use use{on_host ? 0 : ordering_.now(access.stream).tick, ++serial_, access};
  if (allocation.pinned) {
    const bool is_indexed = !footprint.offsets().empty();
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it was a pointer.
    const Region bounds(reinterpret_cast<const void*>(footprint.start()),
                        footprint.end() - footprint.start());
    note_host_memory(allocation, is_indexed ? bounds : footprint.row(), use, raced);
  }
  if (!on_host) {  // work that is queued later is ordered after the host
    block.lanes[access.stream].add(std::move(footprint), std::move(use),
                                   ordering_.known(kHostStream, access.stream));
  }
}

bool History::check(Block& block, const Footprint& footprint, const Access& access,
                    Race::Kind kind) {
  const Use* first = nullptr;
  for (const auto& [stream, lane] : block.lanes) {
    const Use* use =
        lane.conflict(footprint, access.writes, ordering_.known(access.stream, stream));
    first = use != nullptr && (first == nullptr || use->serial > first->serial) ? use : first;
  }
  if (first != nullptr) {
    findings_.add({kind, first->access, access});
  }
  return first != nullptr;
}

void History::check_reuse(const Block& block, const Access& access) {
  for (size_t i = 0; block.inherited && i < block.inherited->size(); ++i) {
    if (const auto& [use, freed_at] = (*block.inherited)[i]; !follows(access.stream, use)) {
      const StreamId owner = block.cache.owner;
      findings_.add({follows(owner, use) ? Race::Kind::kRecycled : Race::Kind::kFreed, use.access,
                     access, owner, freed_at});
    }
  }
}

void History::note_host_memory(const Allocation& allocation, const Region& region, const Use& use,
                               bool raced) {
  if (use.access.writes) {  // the uploads' sources now change for a reason that has been checked
    const auto is_overwritten = [&](const Copy& copy) {
      return !copy.use.access.writes && copy.region.overlaps(region);
    };
    if (!raced) {
      copies_.verify(is_overwritten, use.access.site);
    }
    copies_.erase_if(is_overwritten);
  }
  if (use.access.stream != kHostStream && allocation.pinned) {
    copies_.add(allocation.address, *allocation.pinned, region, use);
  }
}

void History::end_finished_copies(const Site& site) {
  copies_.end_if([&](const Copy& copy) { return follows(kHostStream, copy.use); }, site);
}

void History::allocate(const Allocation& allocation) {
  const auto found = freed_.find(allocation.cache);
  block_of(allocation).inherited = found != freed_.end() ? found->second : nullptr;
}

void History::record_stream(const Allocation& allocation, StreamId stream) {
  if (stream != allocation.cache.owner) {
    block_of(allocation).recorded.insert(stream);
  }
}

bool History::may_race_when_freed(const void* address) const {
  const auto found = blocks_.find(address);
  return found != blocks_.end() && std::ranges::any_of(found->second.lanes, [&](const auto& entry) {
           return entry.first != found->second.cache.owner;
         });
}

void History::release(const void* address, const Site& site) {
  const auto entry = blocks_.extract(address);
  if (entry.empty()) {
    return;
  }
  const Block& block = entry.mapped();
  if (block.cache.owner == kHostStream) {
    copies_.end_if([&](const Copy& copy) { return copy.allocation == address; }, site);
    return;
  }
  for (const auto& [stream, lane] : block.lanes) {
    const Use* last = lane.last();
    // The allocator waits for the recorded streams, and so for all that they have waited for.
    const auto is_after = [&](StreamId other) { return follows(other, *last); };
    if (last != nullptr && !findings_.muted && !is_after(kHostStream) &&
        std::ranges::none_of(block.recorded, is_after)) {
      leave(block.cache, {*last, site});
    }
  }
}

void History::leave(const Cache& cache, const Leftover& leftover) {
  Leftovers& known = freed_[cache];
  std::vector<Leftover> kept;
  for (size_t i = 0; known && i < known->size(); ++i) {
    const Leftover& old = (*known)[i];
    if (old.use.access.stream != leftover.use.access.stream) {
      kept.push_back(old);
    } else if (old.use.serial > leftover.use.serial) {
      return;
    }
  }
  kept.push_back(leftover);
  known = std::make_shared<const std::vector<Leftover>>(std::move(kept));
}

void History::check_freed(StreamId owner, uint64_t mark, const Site& site) {
  for (const auto& [cache, leftovers] : freed_) {
    for (const auto& [use, freed_at] : *leftovers) {
      if (cache.owner == owner && use.serial > mark && !follows(owner, use)) {
        findings_.add({Race::Kind::kFreed, use.access, {owner, true, "", site}, owner, freed_at});
      }
    }
  }
}

void History::unpin(const Region& region, const Site& site) {
  copies_.end_if([&](const Copy& copy) { return copy.region.overlaps(region); }, site);
  for (auto& [stream, lane] : block_of({}).lanes) {
    lane.erase_if([&](const Footprint& where, const Use&) { return where.overlaps(region); });
  }
}

void History::forget_since(uint64_t mark) {
  freed_.clear();
  copies_.erase_if([&](const Copy& copy) { return copy.use.serial > mark; });
  for (auto& [address, block] : blocks_) {
    block.inherited = nullptr;
    for (auto& [stream, lane] : block.lanes) {
      lane.erase_if([&](const Footprint& /*where*/, const Use& use) { return use.serial > mark; });
    }
  }
}

size_t History::size() const {
  size_t count = copies_.size();
  for (const auto& [address, block] : blocks_) {
    for (const auto& [stream, lane] : block.lanes) {
      count += lane.size();
    }
  }
  return count;
}

}  // namespace pinion::races
