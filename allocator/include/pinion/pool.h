// A caching allocator for memory that streams use asynchronously: device or pinned.
#pragma once

#include <pinion/detail/block_map.h>
#include <pinion/memory_source.h>
#include <pinion/pool_stats.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace pinion {

class OutOfMemory : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Thread-safe. Never waits, allocates or deallocates through the source while it holds its lock.
class Pool {
 public:
  static constexpr size_t kAlignment = 256;
  static constexpr size_t kNoLimit = SIZE_MAX;

  // `name` appears in error messages. The pool never holds more than `limit` from the source, which
  // must outlive it.
  Pool(std::string name, MemorySource& source, size_t limit = kNoLimit);
  // Returns idle memory to the source. Blocks that are still live are leaked.
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  // Returns memory for work queued on `stream` from now on. Never null, even for 0 bytes. Throws
  // OutOfMemory if releasing all cached memory does not free enough.
  void* allocate(size_t bytes, StreamId stream = kHostStream);

  // Returns false, and does nothing, unless `address` is a live result of allocate(). If the source
  // fails, the next allocate() or trim() throws its error.
  bool deallocate(void* address) noexcept;

  // Delays reuse of the block that contains `address` until `stream` has finished the work queued
  // before deallocate(). Returns false if no live block holds the address.
  bool record_use(const void* address, StreamId stream);

  // Whether one live block holds all of the range. Does not call the source.
  bool owns(const void* address, size_t bytes = 1);

  // A copy of the live block that holds the address.
  std::optional<Block> block_at(const void* address);

  // Copies of all blocks, in the order of their addresses.
  std::vector<Block> blocks();

  // Counts memory allocated outside the pool against the limit and in the statistics: `requested`
  // bytes, which occupy `reserved`. Throws OutOfMemory as allocate() does.
  void charge(size_t requested, size_t reserved);
  void refund(size_t requested, size_t reserved) noexcept;

  // Waits for streams that may still use freed blocks, and returns idle segments to the source.
  void trim();

  [[nodiscard]] size_t limit() const { return limit_; }
  // Throws OutOfMemory, and keeps the old limit, if more than that is live.
  void set_limit(size_t limit);
  PoolStats stats();
  // Of all blocks, of the small ones, and of the large ones.
  std::array<PoolStats, 3> stats_by_size();
  void reset_peaks();
  void reset_totals();

  // Held across fork(), so that the child does not inherit a lock that no thread will release.
  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }

 private:
  struct Wait {
    Block* block;
    std::shared_ptr<Fence> fence;  // null if creating it failed; reclaim() then retries
  };
  struct Leaving {
    Segment segment;
    std::shared_ptr<Fence> fence;  // to wait for first, or null
  };
  enum class Patience : uint8_t { kSkipBusy, kWait };

  // `refusal` is the source's reason for the last attempt that it refused.
  template <class Attempt>
  auto with_retries(size_t bytes, const std::string& refusal, const Attempt& attempt);
  void* take(size_t bytes, size_t size, StreamId stream);
  void* grow(size_t bytes, size_t size, StreamId stream, std::string& refusal);
  void release_outgrown(size_t size);
  void release_idle(Patience patience);
  void release(std::vector<Leaving> leaving);
  [[noreturn]] void fail(size_t bytes, const std::string& refusal);

  // These need mutex_.
  [[nodiscard]] size_t free_capacity() const;
  void* take_locked(size_t bytes, size_t size, StreamId stream);
  bool take_over_segment(size_t size, StreamId stream);
  std::shared_ptr<Fence> fence_for(const Segment& segment);
  bool must_wait(Block& block, StreamId stream) noexcept;
  void reclaim();
  std::array<PoolStats*, 2> counting(bool small) {
    return {&stats_, small ? &small_stats_ : &large_stats_};
  }
  void make_idle(Block& block);

  const std::string name_;
  MemorySource& source_;
  std::atomic<size_t> limit_;  // changed under mutex_

  std::mutex mutex_;  // guards all below
  BlockMap blocks_;
  // One queue per stream, so that a stalled stream delays only the blocks that it used.
  std::map<StreamId, std::deque<Wait>> waits_;
  size_t promised_ = 0;            // being fetched from the source, and counted against the limit
  std::exception_ptr unreported_;  // error in deallocate(), to be thrown later
  PoolStats stats_;
  PoolStats small_stats_;
  PoolStats large_stats_;
};

}  // namespace pinion
