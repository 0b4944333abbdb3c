// The process's race checker. The guard and the allocators report the program's own calls to it.
// Waits that Pinion adds internally are not reported, so that the result is valid for any driver.
#pragma once

#include <ATen/core/TensorBase.h>

#include <atomic>
#include <cstddef>
#include <string>
#include <vector>

#include "backend/runtime/stream.h"

namespace pinion::race_check {

// Returns the calling thread's source location. It is called without the checker's lock.
using Locate = std::string (*)();

// These nest. stop() takes what start() returned, and describes the races found in between.
size_t start(Locate locate);
std::vector<std::string> stop(size_t started);

extern std::atomic<bool> running;
bool active_in_this_process() noexcept;

// Everything below may be called only after active() has returned true.
inline bool active() noexcept {
  return running.load(std::memory_order_relaxed) && active_in_this_process();
}

// An operator's accesses, which share a name and a site.
class Call {
 public:
  explicit Call(const char* name) : name_(name) {}

  // A null stream is the host. Tensors that are neither the device's nor pinned are ignored.
  void access(const at::TensorBase& tensor, const Stream* stream, bool writes);

 private:
  const std::string& site();

  const char* name_;
  std::string site_;
};

// A null waiter is the host.
void stream_awaited(const Stream* waiter, const Stream& stream);
void event_awaited(const Stream* waiter, const Event& event);
void event_recorded(const Event& event, const Stream& stream);
void event_destroyed(const Event& event) noexcept;

// Returns the result for query(), given the driver's `done`. The first query of work that the host
// has not waited for is always false, so a program that ignores the result races on every run.
bool answer_query(const Stream& stream, bool done);
bool answer_query(const Event& event, bool done);

void stream_recorded(const c10::DataPtr& data, const Stream& stream);
// Call these before the memory is freed or unpinned.
void freed(const void* address) noexcept;
void unpinned(const void* address, size_t bytes) noexcept;

}  // namespace pinion::race_check
