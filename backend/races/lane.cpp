#include "backend/races/lane.h"

#include <algorithm>
#include <array>
#include <unordered_set>

namespace pinion::races {
namespace {

constexpr size_t kLeastPruned = 16;

// Disjoint address ranges that do not touch: the end of each, by its start.
using Ranges = std::map<intptr_t, intptr_t>;

// Returns false if the ranges had all of it already.
bool add_range(Ranges& ranges, intptr_t start, intptr_t end) {
  auto next = ranges.upper_bound(start);
  if (next != ranges.begin() && std::prev(next)->second >= start) {
    if ((--next)->second >= end) {
      return false;
    }
    start = next->first;
  }
  for (; next != ranges.end() && next->first <= end; next = ranges.erase(next)) {
    end = std::max(end, next->second);
  }
  ranges.emplace(start, end);
  return true;
}

}  // namespace

void Lane::add(Footprint footprint, Use use, uint64_t finished) {
  latest_ = use.tick;
  const bool writes = use.access.writes;
  // A few accesses are not worth it, however many rows they have.
  if (size() >= prune_at_ && whole_.size() + indexed_.size() >= kLeastPruned) {
    erase_if([&](const Footprint& /*where*/, const Use& old) { return old.tick <= finished; });
    drop_covered_regions();
    drop_repeated_rows();
    prune_at_ = 2 * size();
  }
  if (!footprint.offsets().empty()) {
    rows_ += footprint.offsets().size();
    indexed_.emplace_back(std::move(footprint), std::move(use));
    return;
  }
  if (footprint.row().is_dense()) {  // as when an optimizer writes all of an embedding
    std::erase_if(indexed_, [&](const auto& entry) {
      const auto& [rows, old] = entry;
      const bool covered = (writes || !old.access.writes) && footprint.start() <= rows.start() &&
                           rows.end() <= footprint.end();
      rows_ -= covered ? rows.offsets().size() : 0;
      return covered;
    });
  }
  whole_.insert_or_assign({footprint.row(), writes}, std::move(use));
}

void Lane::drop_covered_regions() {
  std::vector<decltype(whole_)::iterator> dense;
  for (auto entry = whole_.begin(); entry != whole_.end(); ++entry) {
    if (entry->first.first.is_dense()) {
      dense.push_back(entry);
    }
  }
  std::ranges::sort(dense, std::greater(), [](const auto& entry) { return entry->second.serial; });
  std::array<Ranges, 2> newer;  // the reads, and the writes
  for (const auto& entry : dense) {
    const auto& [region, writes] = entry->first;
    if (!add_range(newer.at(writes ? 1 : 0), region.start(), region.end())) {
      whole_.erase(entry);
    }
  }
}

void Lane::drop_repeated_rows() {
  std::map<std::pair<Region, bool>, std::unordered_set<int64_t>> newer;
  rows_ = 0;
  for (size_t i = indexed_.size(); i-- > 0;) {
    auto& [rows, use] = indexed_[i];
    auto& seen = newer[{rows.row(), use.access.writes}];
    rows.erase_offsets_if([&](int64_t offset) { return !seen.insert(offset).second; });
    rows_ += rows.offsets().size();
  }
  std::erase_if(indexed_, [](const auto& entry) { return entry.first.offsets().empty(); });
}

const Use* Lane::conflict(const Footprint& footprint, bool writes, uint64_t known) const {
  if (latest_ <= known) {
    return nullptr;
  }
  const Use* found = nullptr;
  const auto consider = [&](const auto& where, const Use& use) {
    if ((writes || use.access.writes) && use.tick > known &&
        (found == nullptr || use.serial > found->serial) && footprint.overlaps(where)) {
      found = &use;
    }
  };
  for (const auto& [key, use] : whole_) {
    consider(key.first, use);
  }
  for (const auto& [rows, use] : indexed_) {
    consider(rows, use);
  }
  return found;
}

void Lane::erase_if(const std::function<bool(const Footprint&, const Use&)>& test) {
  std::erase_if(whole_, [&](const auto& entry) { return test(entry.first.first, entry.second); });
  std::erase_if(indexed_, [&](const auto& entry) { return test(entry.first, entry.second); });
}

const Use* Lane::last() const {
  const Use* last = indexed_.empty() ? nullptr : &indexed_.back().second;
  for (const auto& [key, use] : whole_) {
    last = last == nullptr || use.serial > last->serial ? &use : last;
  }
  return last;
}

}  // namespace pinion::races
