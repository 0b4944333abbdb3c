// Owners of a driver's stream and event handles. With a synchronous driver they are always done.
#pragma once

#include <pinion/memory_source.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <thread>

#include "backend/runtime/driver.h"
#include "backend/runtime/internal_api.h"

namespace pinion {

class Event;
class Stream;

// While it is set, a profiler runs each call that gives a stream work. `queue` says whether it did.
using StreamTracer = bool (*)(const Stream& stream, const char* name,
                              const std::function<bool()>& queue);
extern std::atomic<StreamTracer> stream_tracer;

// The time at which a sleep ends. It reads no clock until it has been set.
class Alarm {
 public:
  [[nodiscard]] std::chrono::nanoseconds left() const {
    const std::chrono::nanoseconds end = end_.load(std::memory_order_relaxed);
    return end.count() == 0 ? end : std::max(end - now(), {});
  }
  void set(std::chrono::nanoseconds left) { end_ = left.count() > 0 ? now() + left : left; }
  void wait() const { std::this_thread::sleep_for(left()); }

 private:
  static std::chrono::nanoseconds now() {
    return std::chrono::steady_clock::now().time_since_epoch();
  }

  std::atomic<std::chrono::nanoseconds> end_{};
};

class Stream {
 public:
  Stream(const Driver& driver, int32_t device);
  // Does not own the handle.
  Stream(const Driver& driver, int32_t device, PinionStream* handle)
      : driver_(driver), device_(device), handle_(handle), owned_(false) {}
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  [[nodiscard]] const Driver& driver() const { return driver_; }
  [[nodiscard]] int32_t device() const { return device_; }
  [[nodiscard]] PinionStream* handle() const { return handle_; }

  [[nodiscard]] bool idle() const;
  // Waits for the driver's work, and not for a sleep.
  void synchronize() const;
  // Keeps the stream busy for so long, as far as queries, events and wake() can tell. The driver is
  // not told, as the operators that run on the host would then block it.
  PINION_INTERNAL void sleep(std::chrono::nanoseconds time) const;
  // Waits until the stream's sleeps have ended.
  void wake() const { alarm_.wait(); }
  // Holds back later work until the event is reached.
  void wait(const Event& event) const;
  // Holds back later work until the work now queued on `other` has finished.
  void wait(const Stream& other) const;
  // Restricts the stream's host thread, if it has one, to these cores. An empty list means any.
  PINION_INTERNAL void place(std::span<const int32_t> cores) const;
  // Queues a copy. Its host side must be pinned, and stay allocated until the copy is done.
  void copy(PinionCopyKind kind, void* to, const void* from, size_t bytes) const;
  // Waits for the stream and then copies. The host side may be any memory.
  void copy_now(PinionCopyKind kind, void* to, const void* from, size_t bytes) const;
  // Calls one of the driver's optional functions on this stream. Returns false if it is null or
  // declines, and then nothing was done.
  template <class Function, class... Args>
  bool offer(const char* name, Function* function, Args... args) const {
    const auto queue = [&] { return driver_.handled(function(device_, handle_, args...), name); };
    const StreamTracer tracer = stream_tracer.load(std::memory_order_relaxed);
    return function != nullptr && (tracer != nullptr ? tracer(*this, name, queue) : queue());
  }

 private:
  const Driver& driver_;
  int32_t device_;
  PinionStream* handle_ = nullptr;
  bool owned_ = true;
  mutable Alarm alarm_;

  friend class Event;
};

class Event final : public Fence {
 public:
  Event(const Driver& driver, int32_t device, bool timed = false);
  ~Event() override;
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  [[nodiscard]] PinionEvent* handle() const { return handle_; }

  void record(const Stream& stream);
  [[nodiscard]] bool reached() const override;
  void wait() const override;
  [[nodiscard]] double milliseconds_until(const Event& end) const;

 private:
  const Driver& driver_;
  int32_t device_;
  PinionEvent* handle_ = nullptr;
  Alarm alarm_;
  std::chrono::nanoseconds delay_{};  // what was left of the stream's sleep at record()

  friend class Stream;
};

}  // namespace pinion
