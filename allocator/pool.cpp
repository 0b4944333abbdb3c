#include "allocator/pool.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "allocator/format_bytes.h"

namespace pinion {
namespace {

constexpr size_t kLargestSmallBlock = size_t{1} << 20U;
constexpr size_t kSmallSegment = size_t{2} << 20U;  // one huge page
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

void* Pool::allocate(size_t bytes, StreamId stream) {
  if (bytes > std::min(limit_, kLargestRequest)) {
    fail(bytes);
  }
  const size_t size = round_up(std::max<size_t>(bytes, 1), kAlignment);
  const auto attempt = [&] {
    void* address = take(bytes, size, stream);
    return address != nullptr ? address : grow(bytes, size, stream);
  };
  if (void* address = attempt()) {
    return address;
  }
  {
    const std::scoped_lock lock(mutex_);
    ++stats_.retries;
  }
  release_idle(Patience::kSkipBusy);
  if (void* address = attempt()) {
    return address;
  }
  trim();
  if (void* address = attempt()) {
    return address;
  }
  fail(bytes);
}

void* Pool::take(size_t bytes, size_t size, StreamId stream) {
  const std::scoped_lock lock(mutex_);
  reclaim();
  if (void* address = take_locked(bytes, size, stream)) {
    return address;
  }
  return take_over_segment(size, stream) ? take_locked(bytes, size, stream) : nullptr;
}

// Without this, a program that keeps making streams would keep a cache for each of them.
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

// An idle block may still be in use by its own stream, which orders only that stream's reuse.
std::shared_ptr<Fence> Pool::fence_for(const Segment& segment) {
  return segment.stream == kHostStream ? nullptr : source_.fence(segment.stream);
}

void* Pool::take_locked(size_t bytes, size_t size, StreamId stream) {
  Block* block = blocks_.take(size, stream, is_small(size));
  if (block == nullptr) {
    return nullptr;
  }
  block->requested = bytes;
  stats_.allocations.add(1);
  stats_.requested_bytes.add(bytes);
  stats_.allocated_bytes.add(size);
  stats_.active_bytes.add(size);
  return block->address;
}

void* Pool::grow(size_t bytes, size_t size, StreamId stream) {
  std::unique_lock lock(mutex_);
  const size_t room = limit_ - stats_.reserved_bytes.current - promised_;
  if (size > room) {
    return nullptr;
  }
  // Near the limit, take no spare room that another request may need.
  const size_t preferred = is_small(size) ? kSmallSegment : round_up(size, kSegmentStep);
  const size_t segment_size = preferred <= room / 2 ? preferred : size;
  promised_ += segment_size;
  lock.unlock();

  void* address = nullptr;
  try {
    address = source_.allocate(segment_size);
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
  stats_.segments.add(1);
  stats_.reserved_bytes.add(segment_size);
  return take_locked(bytes, size, stream);
}

void Pool::fail(size_t bytes) {
  const std::scoped_lock lock(mutex_);
  ++stats_.failures;
  const size_t live = stats_.allocated_bytes.current;
  const bool limited = limit_ != kNoLimit;
  throw OutOfMemory(
      name_ + " is out of memory: asked for " + format_bytes(bytes) + ", with " +
      format_bytes(live) + " live, " + format_bytes(stats_.reserved_bytes.current - live) +
      " cached and " + (limited ? format_bytes(limit_) + " allowed" : "no limit set") +
      ". Free some memory" + (limited ? ", raise the limit" : "") + " or ask for less.");
}

bool Pool::deallocate(void* address) noexcept {
  const std::scoped_lock lock(mutex_);
  Block* block = blocks_.find_live(address);
  if (block == nullptr || block->address != address) {
    return false;
  }
  stats_.allocations.remove(1);
  stats_.requested_bytes.remove(block->requested);
  stats_.allocated_bytes.remove(block->size);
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
  } catch (...) {  // NOLINT(bugprone-empty-catch): reclaim() tries again, and may throw.
  }
  waits_[stream].push_back({.block = &block, .fence = std::move(fence)});
  return true;
}

void Pool::reclaim() {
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
  stats_.active_bytes.remove(block.size);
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

bool Pool::owns(const void* address) {
  const std::scoped_lock lock(mutex_);
  return blocks_.find_live(address) != nullptr;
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

void Pool::release_idle(Patience patience) {
  std::vector<std::pair<Segment, std::shared_ptr<Fence>>> leaving;
  {
    const std::scoped_lock lock(mutex_);
    reclaim();
    for (const Segment& segment : blocks_.idle_segments()) {
      auto fence = fence_for(segment);
      if (!fence || patience == Patience::kWait) {
        leaving.emplace_back(segment, std::move(fence));
      }
    }
    for (const auto& [segment, fence] : leaving) {
      blocks_.remove(segment);
    }
  }
  try {
    for (; !leaving.empty(); leaving.pop_back()) {
      const auto& [segment, fence] = leaving.back();
      if (fence) {
        fence->wait();
      }
      source_.deallocate(segment.address, segment.size);
      const std::scoped_lock lock(mutex_);
      stats_.segments.remove(1);
      stats_.reserved_bytes.remove(segment.size);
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

void Pool::reset_peaks() {
  const std::scoped_lock lock(mutex_);
  stats_.reset_peaks();
}

void Pool::reset_totals() {
  const std::scoped_lock lock(mutex_);
  stats_.reset_totals();
}

}  // namespace pinion
