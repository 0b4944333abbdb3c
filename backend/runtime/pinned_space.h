// All of one driver's pinned memory: a pool, and application memory ranges that are pinned in
// place. They share one limit and one set of statistics.
#pragma once

#include <pinion/options.h>
#include <pinion/pool.h>

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "allocator/range_index.h"
#include "backend/runtime/driver.h"
#include "backend/runtime/driver_memory.h"
#include "backend/runtime/locked_memory_tracker.h"
#include "backend/runtime/stream.h"

namespace pinion {

// Thread-safe. The driver must be open, and streams that used the memory must outlive this.
class PinnedSpace {
 public:
  // The calling thread's device. New memory prefers its NUMA node.
  using CurrentDevice = int32_t (*)();

  explicit PinnedSpace(Driver driver, WarningHandler warn = nullptr,
                       CurrentDevice current_device = nullptr);

  // Applies the limit and strict_lock. Throws OutOfMemory if more than the limit is in use.
  void configure(const Options& options);

  [[nodiscard]] const Driver& driver() const { return driver_; }
  [[nodiscard]] size_t locked_bytes() const { return tracker_.locked_bytes(); }

  // Free the result through pool().
  void* allocate(size_t bytes);
  Pool& pool() { return pool_; }
  // Finishes clean-up that failed earlier, and returns the pool's idle memory.
  void trim();

  // Pins a range, which is not empty, until unpin(). If it throws, nothing is pinned.
  PinnedRange& pin(void* address, size_t bytes);
  // Waits for copies that use the range. If the driver fails, `owner` of the memory is kept until a
  // later attempt succeeds.
  void unpin(PinnedRange& range, const std::shared_ptr<void>& owner = nullptr) noexcept;

  // Makes no driver call.
  bool contains(const void* address);

  // Prevents unpinning and reuse of the bytes until the work about to be queued on the stream is
  // done. Returns false if the stream cannot use this memory asynchronously.
  bool record_use(const void* address, size_t bytes, const Stream& stream);

 private:
  class Memory final : public DriverMemory {
   public:
    Memory(const Driver& driver, LockedMemoryTracker& tracker, CurrentDevice current_device)
        : DriverMemory(driver, 0, PINION_MEMORY_PINNED),
          tracker_(tracker),
          current_device_(current_device) {}
    void* allocate(size_t bytes) override;
    void deallocate(void* address, size_t bytes) override;

   private:
    std::optional<int32_t> nearest_node();

    LockedMemoryTracker& tracker_;
    CurrentDevice current_device_;
    std::mutex mutex_;                                 // guards nodes_
    std::map<int32_t, std::optional<int32_t>> nodes_;  // by device, as describing one can be slow
  };

  void acquire(const PageSpan& span);
  void release(const PageSpan& span, const std::shared_ptr<void>& owner) noexcept;
  void unregister(const PageSpan& span, const std::shared_ptr<void>& owner) noexcept;

  Driver driver_;
  LockedMemoryTracker tracker_;
  Memory memory_;
  Pool pool_;

  std::mutex change_mutex_;  // held to pin or unpin a range, driver calls included
  std::mutex index_mutex_;   // guards ranges_, and is never held across a driver call
  RangeIndex ranges_;
};

}  // namespace pinion
