#include "backend/races/host_copies.h"

#include <algorithm>
#include <utility>

namespace pinion::races {
namespace {

using page_watch::Hold;

// Each copy is compared with the others, and its watch may split a mapping in three. Linux allows a
// process 65,530 of those.
constexpr size_t kMostCopies = 4096;

uint64_t fingerprint_of(const Region& region) {
  const Hold loan(Hold::Kind::kLoan, region.start(), region.end());
  return region.fingerprint();
}

Hold watch(const PinnedMemory& memory, const Region& region, bool is_download) {
  if (!is_download && !memory.is_from_pool) {
    return {};
  }
  const intptr_t page = page_watch::page_size();
  return {is_download ? Hold::Kind::kWatchAll : Hold::Kind::kWatchWrites,
          std::max(region.start(), (memory.start + page - 1) / page * page),
          std::min(region.end(), memory.end / page * page)};
}

}  // namespace

void HostCopies::add(const void* allocation, const PinnedMemory& memory, const Region& region,
                     const Use& use) {
  const bool is_download = use.access.writes;
  if (copies_.size() == kMostCopies) {
    end_if([oldest = &copies_.front()](const Copy& old) { return &old == oldest; },
           use.access.site);
  }
  end_if(
      [&](const Copy& old) {
        return old.use.access.stream == use.access.stream && old.use.access.writes == is_download &&
               old.region == region;
      },
      use.access.site);
  copies_.push_back({.allocation = allocation,
                     .region = region,
                     .use = use,
                     .fingerprint = is_download ? 0 : fingerprint_of(region),
                     .watch = watch(memory, region, is_download)});
}

void HostCopies::verify(const Test& test, const Site& site) {
  for (Copy& copy : copies_) {
    if (!copy.use.access.writes && test(copy)) {
      const uint64_t before = std::exchange(copy.fingerprint, fingerprint_of(copy.region));
      if (before != copy.fingerprint) {
        findings_.add({Race::Kind::kChanged, copy.use.access, {kHostStream, true, "", site}});
      }
    }
  }
}

void HostCopies::end_if(const Test& test, const Site& site) {
  verify(test, site);
  erase_if(test);
}

bool HostCopies::any(const Test& test) const {
  return std::ranges::any_of(copies_, test);
}

HostCopies::Test HostCopies::conflicts_with(const Region& region, bool writes) {
  return [&region, writes](const Copy& copy) {
    return (writes || copy.use.access.writes) && copy.region.overlaps(region);
  };
}

void HostCopies::touch(const Region& region, bool writes, const Site& site) {
  const Test conflicts = conflicts_with(region, writes);
  // Once is enough, and the rest of the access then runs at full speed.
  copies_.remove_if([&](const Copy& copy) {
    const bool races = conflicts(copy);
    if (races && !site->is_tools) {
      findings_.add({Race::Kind::kTouched, copy.use.access, {kHostStream, writes, "", site}});
    }
    return races;
  });
}

}  // namespace pinion::races
