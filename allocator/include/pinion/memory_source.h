// Where a Pool gets its memory, and how it learns that a stream has finished using a block.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

namespace pinion {

// Names a queue of asynchronous work. Only a MemorySource knows what it points to.
using StreamId = const void*;

// The host itself, which has no work pending.
inline constexpr StreamId kHostStream = nullptr;

// A point in one stream's work. Safe to use from several threads.
class Fence {
 public:
  virtual ~Fence() = default;
  // Never blocks.
  [[nodiscard]] virtual bool reached() const = 0;
  virtual void wait() const = 0;
};

class MemorySource {
 public:
  virtual ~MemorySource() = default;
  // Returns memory aligned to Pool::kAlignment, or null if there is none to be had.
  virtual void* allocate(size_t bytes) = 0;
  // Why the calling thread's last allocate() returned null, for the pool's error. May be empty.
  virtual std::string refusal() { return {}; }
  // If this throws, the caller still owns the memory.
  virtual void deallocate(void* address, size_t bytes) = 0;
  // Marks the end of the stream's work so far; null if that has all finished. Never blocks.
  virtual std::shared_ptr<Fence> fence(StreamId stream) = 0;
};

}  // namespace pinion
