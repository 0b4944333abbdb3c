#include "backend/embedding/roster.h"

#include <pinion/threads.hpp>

#include <algorithm>
#include <atomic>
#include <numeric>
#include <ranges>
#include <utility>

#include "backend/embedding/cpu_kernels.h"

namespace pinion::embedding {
namespace {

constexpr uint64_t kIdsPerThread = 4096;

// Calls visit(index, array[index]) for each index that is not negative, in any order.
template <class Index, class Array, class Visit>
void visit_at(std::span<Index> indices, Array* array, const PinionThreads& threads,
              const Visit& visit) {
  constexpr uint64_t kAhead = 32;
  Partition(threads, indices.size(), kIdsPerThread).run([=](int32_t, uint64_t begin, uint64_t end) {
    for (uint64_t i = begin; i < end; ++i) {
      __builtin_prefetch(array + std::max<int64_t>(indices[std::min(i + kAhead, end - 1)], 0));
      if (indices[i] >= 0) {
        visit(indices[i], array[indices[i]]);
      }
    }
  });
}

// Grows by a quarter, as spare room counts against the memory for each id.
template <class Vector>
void reserve_for(Vector& vector, int64_t added, int64_t limit = INT64_MAX) {
  const int64_t size = std::ssize(vector);
  if (std::cmp_greater(size + added, vector.capacity())) {
    vector.reserve(std::max(size + added, std::min(size + (size / 4), limit)));
  }
}

}  // namespace

Roster::Roster(const Limits& limits, int64_t rows, std::span<const int64_t> ages,
               std::span<const int64_t> waiting_counts)
    : limits_(limits), rows_(rows), waiting_(std::ssize(waiting_counts)) {
  if (limits.max_rows) {
    ages_.assign(ages.begin(), ages.end());
    ages_.resize(rows);
    clock_ = ages.empty() ? 0 : std::ranges::max(ages);
  }
  waiters_.reserve(waiting_);
  for (const int64_t count : waiting_counts) {
    waiters_.push_back({.entry = 0, .count = static_cast<uint32_t>(count)});
  }
  if (needs_slots()) {
    number_in_order(rows + waiting_);
  }
}

uint64_t Roster::nbytes() const {
  return [](const auto&... vectors) { return ((vectors.capacity() * sizeof(vectors[0])) + ...); }(
             slots_, entries_, ages_, victims_, waiters_);
}

void Roster::translate(std::span<int64_t> entries, const PinionThreads& threads) const {
  if (!direct_) {
    visit_at(entries, slots_.data(), threads,
             [](int64_t& entry, int32_t slot) { entry = std::max(slot, kNoSlot); });
  }
}

void Roster::live_entries(int64_t* entries) const {
  if (direct_) {
    std::iota(entries, entries + rows_, 0);
    return;
  }
  entries = std::ranges::copy(entries_, entries).out;
  for (const Waiter& waiter : waiters_) {
    if (waiter.count > 0) {
      *entries++ = waiter.entry;
    }
  }
}

void Roster::ages(int64_t* ages) const {
  std::fill(std::ranges::copy(ages_, ages).out, ages + rows_, 0);
}

void Roster::waiting_counts(int64_t* counts) const {
  for (const Waiter& waiter : waiters_) {
    if (waiter.count > 0) {
      *counts++ = waiter.count;
    }
  }
}

void Roster::renumber(int64_t capacity) {
  if (needs_slots()) {
    number_in_order(capacity);
  } else {
    slots_ = HugeVector<int32_t>();
    entries_ = HugeVector<uint32_t>();
    direct_ = true;
  }
}

void Roster::number_in_order(int64_t capacity) {
  HugeVector<int32_t> slots;
  slots.reserve(capacity);
  slots.resize(rows_ + waiting_);
  entries_.resize(rows_);
  std::iota(slots.begin(), slots.begin() + rows_, 0);
  std::iota(entries_.begin(), entries_.end(), 0);
  slots_.swap(slots);
  std::erase_if(waiters_, [](const Waiter& waiter) { return waiter.count == 0; });
  for (int64_t i = 0; i < waiting_; ++i) {
    waiters_[i].entry = rows_ + i;
  }
  pack_waiters();
  direct_ = false;
}

void Roster::pack_waiters() noexcept {
  std::erase_if(waiters_, [](const Waiter& waiter) { return waiter.count == 0; });
  first_waiter_ = 0;
  for (int32_t slot = kFirstWaiter; const Waiter& waiter : waiters_) {
    slots_[waiter.entry] = slot--;
  }
}

void Roster::make_room(int64_t entries, int64_t rows, int64_t waiters) {
  reserve_for(slots_, entries);
  reserve_for(entries_, rows, limits_.max_rows.value_or(kMaxRows));
  if (limits_.max_rows) {
    reserve_for(ages_, rows, *limits_.max_rows);
  }
  if (waiters_.size() + waiters > waiters_.capacity()) {
    pack_waiters();
    waiters_.reserve(waiting_ + std::max(waiters, waiting_ / 2));
  }
}

// Takes an entry out of the waiting list, if it is there.
void Roster::release(int64_t entry) noexcept {
  if (int32_t& slot = slots_[entry]; slot <= kFirstWaiter) {
    waiters_[kFirstWaiter - slot].count = 0;
    --waiting_;
    slot = kNoSlot;
  }
}

std::optional<int64_t> Roster::next_victim(const PinionThreads& threads) {
  for (;; victims_.pop_back()) {
    if (victims_.empty()) {
      list_victims(threads);
    }
    if (victims_.empty()) {
      return std::nullopt;
    }
    __builtin_prefetch(&ages_[victims_[victims_.size() - std::min<size_t>(victims_.size(), 16)]]);
    if (ages_[victims_.back()] <= listed_at_) {  // not used since
      return victims_.back();
    }
  }
}

// Lists about an eighth of the rows, so that the scan costs each victim a constant. The sample
// decides only how long the list is, and not its order.
void Roster::list_victims(const PinionThreads& threads) {
  constexpr int64_t kSamples = 1024;
  constexpr int64_t kShare = 8;
  const uint64_t oldest = ages_.empty() ? kInUse : std::ranges::min(ages_);
  if (oldest >= kInUse) {
    return;
  }
  std::vector<uint64_t> sample{oldest};
  for (int64_t row = 0; row < rows_; row += 1 + (rows_ / kSamples)) {
    sample.push_back(std::min(ages_[row], clock_));
  }
  const auto quantile = sample.begin() + (std::ssize(sample) / kShare);
  std::ranges::nth_element(sample, quantile);
  const uint64_t last = std::min(*quantile, oldest + UINT32_MAX);

  HugeVector<uint64_t> items;
  for (int64_t row = 0, ties = 1 + (rows_ / kShare); row < rows_; ++row) {
    if (ages_[row] < last || (ages_[row] == last && ties-- > 0)) {
      items.push_back((ages_[row] - oldest) << 32U | static_cast<uint64_t>(row));
    }
  }
  HugeVector<uint64_t> spare(items.size());
  const std::span sorted = sort_by_high_half(items, spare, last - oldest + 1, threads);
  victims_ = HugeVector<uint32_t>(sorted.rbegin(), sorted.rend());
  listed_at_ = clock_;
}

template <class Change>
void Roster::Call::change_ages(std::span<const int64_t> rows, const Change& change) noexcept {
  if (!roster_.ages_.empty()) {
    visit_at(rows, roster_.ages_.data(), threads_, [change](int64_t, uint64_t& stored) {
      // Threads meet at a popular row. Writing it only once keeps it in all their caches.
      const std::atomic_ref age(stored);
      const uint64_t old = age.load(std::memory_order_relaxed);
      if (change(old) != old) {
        age.store(change(old), std::memory_order_relaxed);
      }
    });
  }
}

Roster::Call::Call(Roster& roster, std::span<const int64_t> rows, const PinionThreads& threads)
    : roster_(roster), rows_(rows), threads_(threads) {}

Roster::Call::~Call() {
  if (!committed_) {
    for (uint64_t& age : roster_.ages_) {
      age &= ~kInUse;
    }
    roster_.victims_.clear();
  }
}

bool Roster::Call::admit(std::span<const int64_t> entries, std::span<const int64_t> occurrences) {
  const Limits& limits = roster_.limits_;
  counts_.resize(entries.size());
  for (const int64_t id : occurrences) {
    ++counts_[id];
  }
  new_rows_.assign(entries.size(), -1);
  bool marked = false;
  for (size_t id = 0; id < entries.size(); ++id) {
    if (entries[id] >= 0 && roster_.slots_[entries[id]] <= kFirstWaiter) {
      counts_[id] += roster_.waiters_[kFirstWaiter - roster_.slots_[entries[id]]].count;
    }
    if (counts_[id] < limits.min_count) {
      continue;
    }
    if (roster_.rows_ + appended_ < limits.max_rows.value_or(kMaxRows)) {
      new_rows_[id] = roster_.rows_ + appended_++;
      continue;
    }
    if (!std::exchange(marked, true)) {
      change_ages(rows_, [](uint64_t age) { return age | kInUse; });
    }
    const std::optional<int64_t> victim = roster_.next_victim(threads_);
    if (!victim) {
      return false;
    }
    roster_.ages_[*victim] |= kInUse;
    evicted_.push_back(new_rows_[id] = *victim);
  }
  if (limits.min_count > 1) {
    std::vector<bool> listed(entries.size());
    for (const int64_t id : std::views::reverse(occurrences)) {
      if (new_rows_[id] < 0 && !listed[id]) {
        listed[id] = true;
        left_waiting_.push_back(id);
      }
    }
  }
  if (!roster_.direct_) {
    roster_.make_room(std::ranges::count(entries, -1), appended_, std::ssize(left_waiting_));
  }
  return true;
}

void Roster::Call::commit(std::span<const int64_t> entries) noexcept {
  Roster& roster = roster_;
  committed_ = true;
  roster.rows_ += appended_;
  if (roster.direct_) {
    return;
  }
  if (!entries.empty()) {
    roster.slots_.resize(std::max(roster.entries(), std::ranges::max(entries) + 1), kNoSlot);
  }
  roster.entries_.resize(roster.rows_);
  visit_at(std::span(evicted_), roster.entries_.data(), kCallingThread,
           [&](int64_t, uint32_t entry) { roster.slots_[entry] = kNoSlot; });
  for (size_t id = 0; id < entries.size(); ++id) {
    roster.release(entries[id]);
    if (const int64_t row = new_rows_[id]; row >= 0) {
      roster.slots_[entries[id]] = static_cast<int32_t>(row);
      roster.entries_[row] = entries[id];
    }
  }
  for (const int64_t id : std::views::reverse(left_waiting_)) {
    roster.slots_[entries[id]] = kFirstWaiter - static_cast<int32_t>(roster.waiters_.size());
    roster.waiters_.push_back(
        {.entry = static_cast<uint32_t>(entries[id]), .count = static_cast<uint32_t>(counts_[id])});
    ++roster.waiting_;
  }
  if (!roster.limits_.max_rows) {
    return;
  }
  while (roster.waiting_ > *roster.limits_.max_rows) {
    if (const Waiter& waiter = roster.waiters_[roster.first_waiter_++]; waiter.count > 0) {
      roster.release(waiter.entry);
    }
  }
  roster.ages_.resize(roster.rows_);
  const auto stamp = [now = ++roster.clock_](uint64_t) { return now; };
  change_ages(rows_, stamp);
  change_ages(new_rows_, stamp);
}

Roster::Erasure Roster::plan_erasure(std::span<const int64_t> entries) {
  Erasure plan{.erased = {entries.begin(), entries.end()}, .moved = {}};
  translate(plan.erased, kCallingThread);
  std::erase(plan.erased, -1);
  std::ranges::sort(plan.erased);
  plan.erased.erase(std::ranges::unique(plan.erased).begin(), plan.erased.end());
  for (int64_t row = rows_ - std::ssize(plan.erased); row < rows_; ++row) {
    if (!std::ranges::binary_search(plan.erased, row)) {
      plan.moved.push_back(row);
    }
  }
  if (direct_ && !plan.erased.empty()) {
    number_in_order(rows_);
  }
  return plan;
}

void Roster::erase(std::span<const int64_t> entries, const Erasure& erasure) noexcept {
  for (const int64_t entry : entries) {
    if (entry >= 0) {
      release(entry);
      slots_[entry] = kNoSlot;
    }
  }
  for (size_t i = 0; i < erasure.moved.size(); ++i) {
    const int64_t gap = erasure.erased[i];
    entries_[gap] = entries_[erasure.moved[i]];
    slots_[entries_[gap]] = static_cast<int32_t>(gap);
    if (limits_.max_rows) {
      ages_[gap] = ages_[erasure.moved[i]];
    }
  }
  rows_ -= std::ssize(erasure.erased);
  entries_.resize(direct_ ? 0 : rows_);
  ages_.resize(limits_.max_rows ? rows_ : 0);
  victims_.clear();
}

}  // namespace pinion::embedding
