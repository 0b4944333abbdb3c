#include "backend/embedding/usage.h"

#include <pinion/threads.hpp>

#include <array>
#include <atomic>
#include <memory>
#include <new>
#include <numeric>
#include <ranges>

#include "backend/embedding/cpu_kernels.h"
#include "backend/hash/shared_work.h"

namespace pinion::embedding {
namespace {

constexpr uint64_t kRowsPerThread = 4096;

int64_t count_of(uint64_t score) {
  return static_cast<int64_t>(score / kOneUse);
}

int64_t tick_of(uint64_t score) {
  return static_cast<int64_t>(score % kOneUse);
}

void prefetch_score(const int64_t* scores, std::span<const int64_t> rows, uint64_t i) {
  constexpr uint64_t kAhead = 96;
  __builtin_prefetch(scores + std::max<int64_t>(rows[std::min(i + kAhead, rows.size() - 1)], 0));
}

// Sorts the rows in the items' low halves by their ticks, and keeps the order of equals. Usually
// the ticks differ only in the calls' numbers, and so one of the three digits does it.
void sort_by_tick(std::span<const int64_t> scores, HugeVector<uint64_t>& items, uint64_t oldest,
                  uint64_t newest, bool has_updates) {
  HugeVector<uint64_t> spare(items.size());
  const auto sort_by = [&](uint64_t limit, const auto& digit_of) {
    for (uint64_t& item : items) {
      const auto row = static_cast<uint32_t>(item);
      item = digit_of(tick_of(scores[row])) << 32U | row;
    }
    if (sort_by_high_half(items, spare, limit).data() == spare.data()) {
      items.swap(spare);
    }
  };
  const auto calls = [&](uint64_t tick) {
    return (tick / kTicksPerCall) - (oldest / kTicksPerCall);
  };
  if (has_updates) {
    sort_by(kTicksPerCall, [](uint64_t tick) { return tick % kTicksPerCall; });
  }
  sort_by(std::min<uint64_t>(calls(newest), UINT32_MAX) + 1, calls);
  if (calls(newest) > UINT32_MAX) {
    sort_by((calls(newest) >> 32U) + 1, [&](uint64_t tick) { return calls(tick) >> 32U; });
  }
}

}  // namespace

// It reads no score, as a branch on one would wait for memory. Threads would fight over a popular
// row's cache line, so each skips the rows that it has just seen.
void apply_stamps(std::span<const Stamp> stamps, const PinionThreads& threads) {
  constexpr uint32_t kNone = UINT32_MAX;
  constexpr size_t kAhead = 48;
  const auto size_of = [](const Stamp& stamp) { return SharedWork::Size{stamp.rows.size()}; };
  SharedWork(threads, stamps, kRowsPerThread, size_of).run([&](const SharedWork::Piece& piece) {
    const auto [scores, rows, tick] = stamps[piece.job];
    std::array<uint32_t, 1024> seen;
    seen.fill(kNone);
    std::array<uint32_t, 2048> block;
    for (uint64_t next = piece.begin; next < piece.end;) {
      size_t kept = 0;
      for (const uint64_t end = std::min(next + block.size(), piece.end); next < end; ++next) {
        const uint32_t row = block[kept] = static_cast<uint32_t>(rows[next]);
        kept += static_cast<size_t>(row != kNone) &
                static_cast<size_t>(row != std::exchange(seen[row % seen.size()], row));
      }
      for (size_t i = 0; i < kept; ++i) {
        __builtin_prefetch(scores + block[std::min(i + kAhead, kept - 1)]);
        std::atomic_ref(scores[block[i]]).store(tick, std::memory_order_relaxed);
      }
    }
  });
}

Usage::Usage(std::span<const int64_t> scores, Clock clock, bool counts_uses)
    : scores_(scores.begin(), scores.end()), clock_(std::move(clock)), counts_uses_(counts_uses) {
  for (int64_t& score : scores_) {
    clock_.tick = std::max(clock_.tick, tick_of(score));
    score = counts_uses ? score : tick_of(score);
  }
}

uint64_t Usage::nbytes() const {
  return ((scores_.capacity() + clock_.carries.capacity()) * sizeof(int64_t)) +
         (victim_count_ * sizeof(uint32_t));
}

std::vector<int64_t> Usage::idle_rows(int64_t calls) const {
  int64_t last_idle = (clock_.tick / kTicksPerCall) - calls;
  for (const int64_t carry : std::views::reverse(clock_.carries)) {
    last_idle -= carry > last_idle ? 1 : 0;
  }
  std::vector<int64_t> rows;
  for (int64_t row = 0; row < std::ssize(scores_); ++row) {
    if (tick_of(scores_[row]) / kTicksPerCall <= last_idle) {
      rows.push_back(row);
    }
  }
  return rows;
}

void Usage::compact(std::span<const int64_t> gaps, std::span<const int64_t> moved,
                    uint64_t rows) noexcept {
  compact_rows(scores_, gaps, moved, rows);
  forget_victims();
}

void Usage::forget_victims() noexcept {
  victims_.clear();
  victim_count_ = 0;
  bound_ = -1;
}

Usage::Step::Step(Usage& usage, std::span<const int64_t> rows, std::span<const int64_t> uses,
                  bool is_training, const PinionThreads& threads)
    : usage_(usage),
      rows_(rows),
      uses_(uses),
      threads_(threads),
      is_training_(is_training),
      now_(usage.clock_.tick +
           (is_training ? kTicksPerCall - (usage.clock_.tick % kTicksPerCall) : 1)) {
  if (auto& own = usage.clock_.carries; carries() && own.size() == own.capacity()) {
    own.reserve((2 * own.size()) + 1);
  }
}

Usage::Step::~Step() {
  if (usage_.clock_.tick != now_ && !earlier_.empty()) {
    for (const auto& earlier : earlier_) {
      for (const auto& [row, score] : earlier) {
        usage_.scores_[row] = score;
      }
    }
    usage_.forget_victims();
  }
}

// Gives the call's rows its tick, and keeps their earlier scores.
void Usage::Step::mark() {
  const Partition parts(threads_, rows_.size(), kRowsPerThread);
  decltype(earlier_) lists(parts.parts() + 1);  // the last is for the victims
  for (auto& earlier : std::span(lists).first(parts.parts())) {
    earlier.reserve((rows_.size() / parts.parts()) + 1);
  }
  earlier_ = std::move(lists);
  parts.run(
      [&, now = now_, scores = usage_.scores_.data()](int32_t part, uint64_t begin, uint64_t end) {
        auto earlier = std::move(earlier_[part]);  // the threads' vectors share a cache line
        const std::span rows = rows_.subspan(begin, end - begin);
        for (uint64_t i = 0; i < rows.size(); ++i) {
          prefetch_score(scores, rows, i);
          if (rows[i] >= 0) {
            // Threads meet at a popular row. Writing it only once keeps it in all their caches.
            const std::atomic_ref score(scores[rows[i]]);
            if (const int64_t old = score.load(std::memory_order_relaxed); tick_of(old) != now) {
              earlier.emplace_back(rows[i], old);
              score.store(old - tick_of(old) + now, std::memory_order_relaxed);
            }
          }
        }
        earlier_[part] = std::move(earlier);
      });
}

int64_t Usage::Step::evict() {
  if (earlier_.empty()) {
    mark();
  }
  auto& victims = usage_.victims_;
  int64_t* scores = usage_.scores_.data();
  for (;;) {
    if (victims.empty()) {
      list_victims();
    }
    if (victims.empty()) {
      return -1;
    }
    auto& [count, rows] = *victims.begin();
    __builtin_prefetch(scores + rows[std::min<size_t>(rows.size() - 1, 64)]);
    const int64_t row = rows.front();
    const int64_t score = scores[row];
    const bool is_unused =
        count_of(score) == count && tick_of(score) != now_ && score <= usage_.bound_;
    is_unused ? void(earlier_.back().emplace_back(row, score)) : void();
    rows.pop_front();
    --usage_.victim_count_;
    rows.empty() ? void(victims.erase(victims.begin())) : void();
    if (is_unused) {
      scores[row] = now_;
      return row;
    }
  }
}

// Marks the rows too. Those that stay below the bound join the victims again.
void Usage::Step::count_uses() {
  int64_t* scores = usage_.scores_.data();
  // Rows and their counts, and as much room to sort them in.
  const std::unique_ptr<uint64_t[]> low(new (std::nothrow) uint64_t[2 * rows_.size()]);
  low == nullptr ? usage_.forget_victims() : void();
  const int64_t least_unlisted = usage_.bound_ < 0 ? 0 : count_of(usage_.bound_);
  uint64_t kept = 0;
  for (uint64_t i = 0; i < rows_.size(); ++i) {
    prefetch_score(scores, rows_, i);
    if (const int64_t row = rows_[i]; row >= 0) {
      const int64_t count =
          std::min(count_of(scores[row]) + (uses_.empty() ? 1 : uses_[i]), kMostUses);
      scores[row] = (count * kOneUse) + now_;
      if (least_unlisted > 0) {
        low[kept] = static_cast<uint64_t>(row) << 32U | static_cast<uint64_t>(count);
        kept += count < least_unlisted ? 1 : 0;
      }
    }
  }
  const std::span both(low.get(), 2 * kept);
  try {
    for (const uint64_t item :
         sort_by_high_half(both.first(kept), both.last(kept), usage_.scores_.size())) {
      if (const int64_t count = static_cast<uint32_t>(item);
          count_of(scores[item >> 32U]) == count) {
        usage_.victims_[count].push_back(item >> 32U);
        ++usage_.victim_count_;
      }
    }
  } catch (const std::bad_alloc&) {
    usage_.forget_victims();
  }
}

Stamp Usage::Step::commit(uint64_t rows, int64_t max_rows) noexcept {
  HugeVector<int64_t>& scores = usage_.scores_;
  scores.resize(rows, now_);
  usage_.clock_.tick = now_;
  if (carries()) {
    usage_.clock_.carries.push_back(now_ / kTicksPerCall);
  }
  if (!usage_.counts_uses_) {
    return earlier_.empty() ? Stamp{scores.data(), rows_, now_} : Stamp();
  }
  count_uses();
  int64_t& ids = usage_.clock_.ids_since_halving;
  ids = std::accumulate(uses_.begin(), uses_.end(), ids + (uses_.empty() ? std::ssize(rows_) : 0));
  const bool halves = ids >= kIdsPerHalving * max_rows;
  if (halves) {
    ids = 0;
    std::ranges::for_each(
        scores, [](int64_t& score) { score = (count_of(score) / 2 * kOneUse) + tick_of(score); });
  }
  if (halves || usage_.victim_count_ > rows / 2) {
    usage_.forget_victims();
  }
  return {};
}

// Lists about an eighth of the rows, so that the scan costs each victim a constant. The sample
// decides only how long the list is, and not its order.
void Usage::Step::list_victims() {
  constexpr int64_t kSamples = 1024;
  constexpr int64_t kShare = 8;
  const std::span scores = usage_.scores();
  const int64_t rows = std::ssize(scores);
  std::vector<int64_t> sample;
  for (int64_t row = 0; row < rows; row += 1 + (rows / kSamples)) {
    tick_of(scores[row]) != now_ ? sample.push_back(scores[row]) : void();
  }
  int64_t bound = (usage_.counts_uses_ ? kMostUses * kOneUse : 0) + now_ - 1;
  if (!sample.empty()) {
    const auto quantile = sample.begin() + (std::ssize(sample) / kShare);
    std::ranges::nth_element(sample, quantile);
    bound = *quantile;
  }

  // Whether a row is low is unpredictable, so each is written, and is kept only if it is.
  HugeVector<uint64_t> items;
  items.reserve(rows / (kShare - 2));
  std::array<uint64_t, 1024> block;
  for (int64_t row = 0, ties = 1 + (rows / kShare); row < rows;) {
    size_t kept = 0;
    const int64_t limit = bound + (ties > 0 ? 1 : 0);
    for (const int64_t end = std::min(row + std::ssize(block), rows); row < end; ++row) {
      block[kept] = row;
      kept += static_cast<size_t>(scores[row] < limit) &
              static_cast<size_t>(tick_of(scores[row]) != now_);
      ties -= scores[row] == bound ? 1 : 0;
    }
    items.insert(items.end(), block.begin(), block.begin() + kept);
  }
  int64_t oldest = now_;
  int64_t newest = 0;
  bool has_updates = false;
  for (const uint64_t row : items) {
    oldest = std::min(oldest, tick_of(scores[row]));
    newest = std::max(newest, tick_of(scores[row]));
    has_updates |= scores[row] % kTicksPerCall != 0;
  }
  sort_by_tick(scores, items, std::min(oldest, newest), newest, has_updates);
  usage_.bound_ = bound;
  for (const uint32_t row : items) {
    usage_.victims_[usage_.counts_uses_ ? count_of(scores[row]) : 0].push_back(row);
    ++usage_.victim_count_;
  }
}

}  // namespace pinion::embedding
