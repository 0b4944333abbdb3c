// The process's race checker. The guard and the allocators report the program's own calls to it.
// Waits that Pinion adds internally are not reported, so that the result is valid for any driver.
#pragma once

#include <ATen/core/TensorBase.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backend/races/page_watch.h"
#include "backend/races/region.h"
#include "backend/races/report.h"
#include "backend/runtime/stream.h"

namespace pinion::race_check {

// Find the calling thread's place in the program. They are called without the checker's lock.
struct Locator {
  races::Site (*stack)();
  std::string (*caller)();  // only the line that has called Pinion
};
// Call it once, before any other thread uses the device.
PINION_INTERNAL void set_locator(Locator locator);
races::Site locate();

// How far the history had come.
struct Progress {
  size_t races = 0;
  uint64_t mark = 0;
};

// These nest. take() describes the races since `since`, forgets them, and moves `since` on. With
// `is_end`, code that is not checked may come next, and allocate on the current streams.
Progress start();
std::vector<std::string> take(Progress& since, bool is_end);
void stop();

// From now on, each race that no inner check is to report is appended to this file at once, so that
// another process learns of it however this one ends.
PINION_INTERNAL void log_to(const std::string& path);

// These nest too. In between, no thread's accesses are checked or remembered.
PINION_INTERNAL void begin_ignoring();
PINION_INTERNAL void end_ignoring();

// As in races::History. They do nothing unless a check is running.
PINION_INTERNAL uint64_t mark();
PINION_INTERNAL void forget_since(uint64_t mark);

// Remembers the calling line, as a check may start later.
void stream_created(c10::Device device, int64_t id);

// While one lives, this thread's operators are Pinion's own work, and no check looks at them.
class Unobserved {
 public:
  Unobserved() { ++depth; }
  ~Unobserved() { --depth; }
  Unobserved(const Unobserved&) = delete;
  Unobserved& operator=(const Unobserved&) = delete;

  static inline thread_local int depth = 0;
};

// The bytes of a tensor that has some.
races::Region region_of(const at::TensorBase& tensor);

// A copy of a name for Call.
std::string_view kept_for_ever(const std::string& name);

extern std::atomic<bool> running;
bool active_in_this_process() noexcept;

// Everything below may be called only after active() has returned true.
inline bool active() noexcept {
  return running.load(std::memory_order_relaxed) && active_in_this_process();
}

// An operator's accesses, which share a name and a site. Keep it until the operator has run, as it
// lets that use the pinned memory that is being watched.
class Call {
 public:
  // The name must never be freed.
  explicit Call(std::string_view name);

  // Tensors that are neither the device's nor pinned are ignored. `part` is what is used of the
  // tensor, if that is not all of it.
  void access(const at::TensorBase& tensor, StreamId stream, bool writes,
              std::optional<races::Footprint> part = std::nullopt);
  // The same for some of the device's memory.
  void access(const c10::DataPtr& data, StreamId stream, bool writes, races::Footprint part);

 private:
  bool is_programs();

  std::string_view name_;
  races::Site site_;
  std::vector<races::page_watch::Hold> loans_;
};

// While it is set, the memory that this thread allocates counts as written by that call.
inline thread_local Call* writer_of_new_memory = nullptr;

// A stream of the model alone, on which a process group runs its collectives, or with `peer`, its
// sends and receives. It is valid for the life of the process.
StreamId collective_stream(const std::string& group, c10::Device device, std::optional<int> peer);

// A stream is a Stream's address, or one of the above. An event is any address.
void stream_awaited(StreamId waiter, StreamId stream);
void event_awaited(StreamId waiter, const void* event);
void event_recorded(const void* event, StreamId stream);
void event_destroyed(const void* event) noexcept;

// Returns the result for query(), given the driver's `done`. The first query of work that the host
// has not waited for is always false, so a program that ignores the result races on every run.
bool answer_stream_query(StreamId stream, bool done);
bool answer_event_query(const void* event, bool done);
void device_awaited(c10::Device device);

void allocated(const c10::DataPtr& data, size_t bytes);
void stream_recorded(const c10::DataPtr& data, StreamId stream);
// Call these before the memory is freed or unpinned.
void freed(const void* address) noexcept;
void unpinned(const void* address, size_t bytes) noexcept;

}  // namespace pinion::race_check
