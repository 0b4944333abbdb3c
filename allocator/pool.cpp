#include <pinion/pool.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "allocator/format_bytes.h"
#include "allocator/pages.h"

namespace pinion {
namespace {

constexpr size_t kLargestSmallBlock = size_t{1} << 20U;
constexpr size_t kSmallSegment = kHugePage;
constexpr size_t kSegmentStep = size_t{64} << 10U;
constexpr size_t kLargestRequest = SIZE_MAX / 2;  // so that rounding cannot overflow

size_t round_up(size_t size, size_t step) {
  return (size + step - 1) / step * step;
}

bool is_small(size_t size) {
  return size <= kLargestSmallBlock;
}

}  // namespace

Pool::Pool(std::string name, MemorySource& source, size_t limit)
    : name_(std::move(name)), source_(source), limit_(limit) {}

Pool::~Pool() {
  try {
    trim();
  } catch (...) {  // NOLINT(bugprone-empty-catch): a failed stream may still write, so leak.
  }
}

template <class Attempt>
auto Pool::with_retries(size_t bytes, const std::string& refusal, const Attempt& attempt) {
  if (bytes > std::min(limit(), kLargestRequest)) {
    fail(bytes, refusal);
  }
  if (auto result = attempt()) {
    return result;
  }
  {
    const std::scoped_lock lock(mutex_);
    ++stats_.retries;
  }
  release_idle(Patience::kSkipBusy);
  if (auto result = attempt()) {
    return result;
  }
  trim();
  if (auto result = attempt()) {
    return result;
  }
  fail(bytes, refusal);
}

void* Pool::allocate(size_t bytes, StreamId stream) {
  std::string refusal;
  return with_retries(bytes, refusal, [&] {
    const size_t size = round_up(std::max<size_t>(bytes, 1), kAlignment);
    void* address = take(bytes, size, stream);
    return address != nullptr ? address : grow(bytes, size, stream, refusal);
  });
}

std::vector<Block> Pool::blocks() {
  const std::scoped_lock lock(mutex_);
  return blocks_.all();
}

void Pool::charge(size_t requested, size_t reserved) {
  with_retries(reserved, {}, [&] {
    const std::scoped_lock lock(mutex_);
    if (reserved > free_capacity()) {
      return false;
    }
    for (PoolStats* stats : counting(false)) {
      stats->requested_bytes.add(requested);
      for (Gauge* gauge : {&stats->allocated_bytes, &stats->active_bytes, &stats->reserved_bytes}) {
        gauge->add(reserved);
      }
    }
    return true;
  });
}

void Pool::refund(size_t requested, size_t reserved) noexcept {
  const std::scoped_lock lock(mutex_);
  for (PoolStats* stats : counting(false)) {
    stats->requested_bytes.remove(requested);
    for (Gauge* gauge : {&stats->allocated_bytes, &stats->active_bytes, &stats->reserved_bytes}) {
      gauge->remove(reserved);
    }
  }
}

size_t Pool::free_capacity() const {
  return limit_ - stats_.reserved_bytes.current - promised_;
}

void Pool::set_limit(size_t limit) {
  trim();
  const std::scoped_lock lock(mutex_);
  if (const size_t held = limit_ - free_capacity(); held > limit) {
    throw OutOfMemory(name_ + " cannot be limited to " + format_bytes(limit) + ": it holds " +
                      format_bytes(held) + " that is in use. Free that first.");
  }
  limit_ = limit;
}

void* Pool::take(size_t bytes, size_t size, StreamId stream) {
  const std::scoped_lock lock(mutex_);
  reclaim();
  if (void* address = take_locked(bytes, size, stream)) {
    return address;
  }
  return take_over_segment(size, stream) ? take_locked(bytes, size, stream) : nullptr;
}

// Reuses another stream's idle segment, or a program would keep a cache for every stream it used.
bool Pool::take_over_segment(size_t size, StreamId stream) {
  std::optional<Segment> best;
  for (const Segment& segment : blocks_.idle_segments()) {
    if (segment.small == is_small(size) && segment.size >= size &&
        (!best || segment.size < best->size) && !fence_for(segment)) {
      best = segment;
    }
  }
  if (best) {
    blocks_.remove(*best);
    best->stream = stream;
    blocks_.add(*best);
  }
  return best.has_value();
}

// A free block's own stream may still be using it, so any other user must wait for this fence.
std::shared_ptr<Fence> Pool::fence_for(const Segment& segment) {
  return segment.stream == kHostStream ? nullptr : source_.fence(segment.stream);
}

void* Pool::take_locked(size_t bytes, size_t size, StreamId stream) {
  Block* block = blocks_.take(size, stream, is_small(size));
  if (block == nullptr) {
    return nullptr;
  }
  block->requested = bytes;
  for (PoolStats* stats : counting(block->segment.small)) {
    stats->allocations.add(1);
    stats->active_blocks.add(1);
    stats->requested_bytes.add(bytes);
    stats->allocated_bytes.add(size);
    stats->active_bytes.add(size);
  }
  return block->address;
}

void* Pool::grow(size_t bytes, size_t size, StreamId stream, std::string& refusal) {
  release_outgrown(size);
  std::unique_lock lock(mutex_);
  if (size > free_capacity()) {
    return nullptr;
  }
  // Near the limit, take no spare capacity that another request may need.
  const size_t preferred = is_small(size) ? kSmallSegment : round_up(size, kSegmentStep);
  const size_t segment_size = preferred <= free_capacity() / 2 ? preferred : size;
  promised_ += segment_size;
  lock.unlock();

  void* address = nullptr;
  try {
    address = source_.allocate(segment_size);
    refusal = address == nullptr ? source_.refusal() : std::string();
  } catch (...) {
    lock.lock();
    promised_ -= segment_size;
    throw;
  }

  lock.lock();
  promised_ -= segment_size;
  if (address == nullptr) {
    return nullptr;
  }
  blocks_.add({.address = static_cast<std::byte*>(address),
               .size = segment_size,
               .stream = stream,
               .small = is_small(size)});
  for (PoolStats* stats : counting(is_small(size))) {
    stats->segments.add(1);
    stats->reserved_bytes.add(segment_size);
  }
  return take_locked(bytes, size, stream);
}

void Pool::fail(size_t bytes, const std::string& refusal) {
  const std::scoped_lock lock(mutex_);
  ++stats_.failures;
  const size_t live = stats_.allocated_bytes.current;
  const bool limited = limit_ != kNoLimit;
  throw OutOfMemory(name_ + " is out of memory: asked for " + format_bytes(bytes) + ", with " +
                    format_bytes(live) + " live, " +
                    format_bytes(stats_.reserved_bytes.current - live) + " cached and " +
                    (limited ? format_bytes(limit_) + " allowed" : "no limit set") +
                    ". Free some memory" + (limited ? ", raise the limit" : "") +
                    " or ask for less." + (refusal.empty() ? "" : " (" + refusal + ")"));
}

bool Pool::deallocate(void* address) noexcept {
  const std::scoped_lock lock(mutex_);
  Block* block = blocks_.find_live(address);
  if (block == nullptr || block->address != address) {
    return false;
  }
  for (PoolStats* stats : counting(block->segment.small)) {
    stats->allocations.remove(1);
    stats->requested_bytes.remove(block->requested);
    stats->allocated_bytes.remove(block->size);
  }
  block->state = Block::State::kPending;
  std::erase_if(block->users, [&](StreamId stream) { return !must_wait(*block, stream); });
  if (block->users.empty()) {
    make_idle(*block);
  }
  return true;
}

bool Pool::must_wait(Block& block, StreamId stream) noexcept {
  std::shared_ptr<Fence> fence;
  try {
    fence = source_.fence(stream);
    if (!fence) {
      return false;
    }
  } catch (...) {
    unreported_ = std::current_exception();
  }
  waits_[stream].push_back({.block = &block, .fence = std::move(fence)});
  return true;
}

void Pool::reclaim() {
  if (unreported_) {
    std::rethrow_exception(std::exchange(unreported_, nullptr));
  }
  for (auto entry = waits_.begin(); entry != waits_.end();) {
    auto& [stream, queue] = *entry;
    for (; !queue.empty(); queue.pop_front()) {
      Wait& wait = queue.front();
      if (!wait.fence) {
        wait.fence = source_.fence(stream);
      }
      if (wait.fence && !wait.fence->reached()) {
        break;
      }
      std::erase(wait.block->users, stream);
      if (wait.block->users.empty()) {
        make_idle(*wait.block);
      }
    }
    entry = queue.empty() ? waits_.erase(entry) : std::next(entry);
  }
}

void Pool::make_idle(Block& block) {
  for (PoolStats* stats : counting(block.segment.small)) {
    stats->active_blocks.remove(1);
    stats->active_bytes.remove(block.size);
  }
  blocks_.give_back(block);
}

bool Pool::record_use(const void* address, StreamId stream) {
  const std::scoped_lock lock(mutex_);
  Block* block = blocks_.find_live(address);
  if (block == nullptr) {
    return false;
  }
  if (stream != block->segment.stream && stream != kHostStream &&
      std::ranges::find(block->users, stream) == block->users.end()) {
    block->users.push_back(stream);
  }
  return true;
}

bool Pool::owns(const void* address, size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const Block* block = blocks_.find_live(address);
  return block != nullptr && bytes <= static_cast<size_t>(block->address + block->size -
                                                          static_cast<const std::byte*>(address));
}

std::optional<Block> Pool::block_at(const void* address) {
  const std::scoped_lock lock(mutex_);
  const Block* block = blocks_.find_live(address);
  return block != nullptr ? std::optional(*block) : std::nullopt;
}

void Pool::trim() {
  std::vector<std::shared_ptr<Fence>> fences;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [stream, queue] : waits_) {
      if (auto fence = source_.fence(stream)) {
        fences.push_back(std::move(fence));
      }
    }
  }
  for (const auto& fence : fences) {
    fence->wait();
  }
  release_idle(Patience::kWait);
}

// Frees one smaller idle segment, which the new one replaces. With varying request sizes, the pool
// then converges on as many segments as are in use at once. Each replacement grows the pool, so a
// steady workload cannot keep replacing segments for ever.
void Pool::release_outgrown(size_t size) {
  if (is_small(size)) {
    return;
  }
  std::optional<Segment> best;
  {
    const std::scoped_lock lock(mutex_);
    for (const Segment& segment : blocks_.idle_segments()) {
      if (!segment.small && segment.size < size && (!best || segment.size > best->size) &&
          !fence_for(segment)) {
        best = segment;
      }
    }
    if (!best) {
      return;
    }
    blocks_.remove(*best);
  }
  release({{.segment = *best, .fence = nullptr}});
}

void Pool::release_idle(Patience patience) {
  std::vector<Leaving> leaving;
  {
    const std::scoped_lock lock(mutex_);
    reclaim();
    for (const Segment& segment : blocks_.idle_segments()) {
      auto fence = fence_for(segment);
      if (!fence || patience == Patience::kWait) {
        leaving.push_back({.segment = segment, .fence = std::move(fence)});
      }
    }
    for (const auto& [segment, fence] : leaving) {
      blocks_.remove(segment);
    }
  }
  release(std::move(leaving));
}

// The segments were removed from blocks_. Any that cannot be released are added back.
void Pool::release(std::vector<Leaving> leaving) {
  try {
    for (; !leaving.empty(); leaving.pop_back()) {
      const auto& [segment, fence] = leaving.back();
      if (fence) {
        fence->wait();
      }
      source_.deallocate(segment.address, segment.size);
      const std::scoped_lock lock(mutex_);
      for (PoolStats* stats : counting(segment.small)) {
        stats->segments.remove(1);
        stats->reserved_bytes.remove(segment.size);
      }
    }
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    for (const auto& [segment, fence] : leaving) {
      blocks_.add(segment);
    }
    throw;
  }
}

PoolStats Pool::stats() {
  const std::scoped_lock lock(mutex_);
  return stats_;
}

std::array<PoolStats, 3> Pool::stats_by_size() {
  const std::scoped_lock lock(mutex_);
  return {stats_, small_stats_, large_stats_};
}

void Pool::reset_peaks() {
  const std::scoped_lock lock(mutex_);
  for (PoolStats* stats : {&stats_, &small_stats_, &large_stats_}) {
    stats->reset_peaks();
  }
}

void Pool::reset_totals() {
  const std::scoped_lock lock(mutex_);
  for (PoolStats* stats : {&stats_, &small_stats_, &large_stats_}) {
    stats->reset_totals();
  }
}

}  // namespace pinion
