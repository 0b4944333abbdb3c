#include "allocator/range_index.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <utility>

namespace pinion {

std::vector<PageSpan> RangeIndex::missing(std::byte* address, size_t size) const {
  const auto down = [&](std::byte* at) {
    return at - (reinterpret_cast<uintptr_t>(at) % page_size_);
  };
  const auto up = [&](std::byte* at) { return down(at + page_size_ - 1); };
  std::byte* const end = address + size;

  std::vector<PageSpan> spans;
  for (std::byte* at = down(address); at < end;) {
    const auto next = holdings_.upper_bound(at);
    const PageSpan* held = next != holdings_.end() ? &next->second.span : nullptr;
    if (held != nullptr && held->address <= at) {
      at = held->address + held->size;
      continue;
    }
    std::byte* stop = at < address || at == down(end) ? at + page_size_ : down(end);
    stop = std::min(stop, held != nullptr ? held->address : up(end));
    spans.push_back({.address = at, .size = static_cast<size_t>(stop - at)});
    at = stop;
  }
  return spans;
}

PinnedRange& RangeIndex::add(std::byte* address, size_t size) {
  for (const PageSpan& span : missing(address, size)) {
    holdings_.emplace(span.address + span.size, Holding{.span = span, .ranges = {}});
  }
  auto owned = std::make_unique<PinnedRange>(PinnedRange{.address = address, .size = size});
  PinnedRange& range = *owned;
  ranges_.emplace(&range, std::move(owned));
  for (auto it = holdings_.upper_bound(address);
       it != holdings_.end() && it->second.span.address < address + size; ++it) {
    it->second.ranges.push_back(&range);
  }
  return range;
}

std::vector<PageSpan> RangeIndex::remove(PinnedRange& range) {
  std::vector<PageSpan> freed;
  for (auto it = holdings_.upper_bound(range.address);
       it != holdings_.end() && it->second.span.address < range.address + range.size;) {
    std::erase(it->second.ranges, &range);
    if (it->second.ranges.empty()) {
      freed.push_back(it->second.span);
      it = holdings_.erase(it);
    } else {
      ++it;
    }
  }
  ranges_.erase(&range);
  return freed;
}

std::vector<PinnedRange*> RangeIndex::find(const void* address, size_t size) {
  const auto* first = static_cast<const std::byte*>(address);
  std::vector<PinnedRange*> found;
  if (const auto it = holdings_.upper_bound(first); it != holdings_.end()) {
    std::ranges::copy_if(
        it->second.ranges, std::back_inserter(found), [&](const PinnedRange* range) {
          return range->address <= first && first + size <= range->address + range->size;
        });
  }
  return found;
}

}  // namespace pinion
