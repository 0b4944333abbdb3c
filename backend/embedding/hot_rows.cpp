#include "backend/embedding/hot_rows.h"

#include <algorithm>

namespace pinion::embedding {
namespace {

constexpr uint32_t kCached = 1U << 31U;
constexpr uint32_t kCountBits = 4;
constexpr uint32_t kEraMask = (kCached >> kCountBits) - 1;
constexpr uint64_t kStatesAhead = 16;
// An era lasts for this many repeated misses for each slot.
constexpr uint64_t kEraLength = 8;

}  // namespace

HotRows::HotRows(uint64_t row_count, uint64_t slot_count) : states_(row_count), slots_(slot_count) {
  lists_.fill(kNone);
  evicted_.reserve(slot_count);
}

void HotRows::find(std::span<const int64_t> rows, std::span<int64_t> slots) const {
  for (size_t i = 0; i < rows.size(); ++i) {
    if (i + kStatesAhead < rows.size() && rows[i + kStatesAhead] >= 0) {
      __builtin_prefetch(&states_[rows[i + kStatesAhead]]);
    }
    const uint32_t state = rows[i] >= 0 ? states_[rows[i]] : 0;
    slots[i] = state >= kCached ? int64_t{state - kCached} : kAbsent;
  }
}

void HotRows::count_hits(std::span<const int64_t> slots) {
  ++batch_;
  for (const int64_t index : slots) {
    if (index != kAbsent) {
      Slot& slot = slots_[index];
      slot.count += static_cast<uint8_t>(slot.batch != batch_ && slot.count < kMaxCount);
      slot.batch = batch_;
    }
  }
}

void HotRows::admit(std::span<const int64_t> rows, std::span<int64_t> slots) {
  for (size_t i = 0; i < rows.size(); ++i) {
    const uint32_t count = std::min(count_of_absent(rows[i]) + 1, kMaxCount);
    repeated_misses_ += count > 1 ? 1 : 0;
    if (const uint32_t slot = take_slot_for(count); slot != kNone) {
      slots_[slot].row = static_cast<uint32_t>(rows[i]);
      slots_[slot].batch = batch_;
      slots_[slot].count = static_cast<uint8_t>(count);
      states_[rows[i]] = kCached | slot;
    } else {
      set_absent(rows[i], count);
    }
  }
  find(rows, slots);  // only now, as a row may have displaced an earlier one
  if (repeated_misses_ >= kEraLength * slots_.size()) {
    halve_counts();
  }
}

void HotRows::evict(std::span<const int64_t> rows) {
  for (const int64_t row : rows) {
    if (row >= 0 && states_[row] >= kCached) {
      evicted_.push_back(states_[row] - kCached);
      vacate(evicted_.back());
    }
  }
}

void HotRows::evict_all() {
  for (uint32_t slot = 0; slot < used_; ++slot) {
    vacate(slot);
  }
  lists_.fill(kNone);
  evicted_.clear();
  used_ = 0;
}

uint32_t HotRows::count_of_absent(uint64_t row) const {
  const uint32_t eras = (era_ - (states_[row] >> kCountBits)) & kEraMask;
  return (states_[row] & kMaxCount) >> std::min(eras, kCountBits);
}

void HotRows::set_absent(uint64_t row, uint32_t count) {
  states_[row] = (era_ << kCountBits) | count;
}

void HotRows::vacate(uint32_t slot) {
  if (slots_[slot].row != kNone) {
    set_absent(slots_[slot].row, slots_[slot].count);
    slots_[slot].row = kNone;
  }
}

void HotRows::push(uint32_t slot) {
  slots_[slot].next = lists_[slots_[slot].count];
  lists_[slots_[slot].count] = slot;
}

// The slot is in a list on return. One that was evicted stays in its old list, which may be for a
// higher count. That protects its next row until the era ends.
uint32_t HotRows::take_slot_for(uint32_t count) {
  const auto listed = [&](uint32_t slot) {
    slots_[slot].count = static_cast<uint8_t>(count);
    push(slot);
    return slot;
  };
  if (!evicted_.empty()) {
    const uint32_t slot = evicted_.back();
    evicted_.pop_back();
    return slot;
  }
  if (used_ < slots_.size()) {
    return listed(used_++);
  }
  for (uint32_t least = 0; least < count && count > 1; ++least) {
    while (lists_[least] != kNone) {
      const uint32_t slot = lists_[least];
      lists_[least] = slots_[slot].next;
      if (slots_[slot].count <= least) {
        vacate(slot);
        return listed(slot);
      }
      push(slot);
    }
  }
  return kNone;
}

void HotRows::halve_counts() {
  era_ = (era_ + 1) & kEraMask;
  repeated_misses_ = 0;
  lists_.fill(kNone);
  for (uint32_t slot = 0; slot < used_; ++slot) {
    slots_[slot].count /= 2;
    push(slot);
  }
}

}  // namespace pinion::embedding
