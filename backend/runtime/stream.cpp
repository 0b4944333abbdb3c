#include "backend/runtime/stream.h"

#include <string>

namespace pinion {

std::atomic<StreamTracer> stream_tracer = nullptr;

Stream::Stream(const Driver& driver, int32_t device) : driver_(driver), device_(device) {
  if (driver_.asynchronous()) {
    driver_.check(driver_.api().stream_create(device_, &handle_), "stream_create");
  }
}

Stream::~Stream() {
  if (handle_ != nullptr && owned_) {
    driver_.deferred_frees().attempt([&driver = driver_, device = device_, handle = handle_] {
      driver.check(driver.api().stream_destroy(device, handle), "stream_destroy");
    });
  }
}

bool Stream::idle() const {
  int32_t done = 1;
  if (handle_ != nullptr) {
    driver_.check(driver_.api().stream_query(device_, handle_, &done), "stream_query");
  }
  return done != 0 && alarm_.left().count() == 0;
}

void Stream::sleep(std::chrono::nanoseconds time) const {
  alarm_.set(alarm_.left() + time);
}

void Stream::synchronize() const {
  driver_.deferred_frees().retry();
  if (handle_ != nullptr) {
    driver_.check(driver_.api().stream_synchronize(device_, handle_), "stream_synchronize");
  }
}

void Stream::wait(const Event& event) const {
  if (const auto left = event.alarm_.left(); left > alarm_.left()) {
    alarm_.set(left);
  }
  if (handle_ != nullptr) {
    driver_.check(driver_.api().stream_wait_event(device_, handle_, event.handle()),
                  "stream_wait_event");
  }
}

void Stream::wait(const Stream& other) const {
  const bool same = other.handle_ == handle_ && other.device_ == device_;  // one may be borrowed
  if (!same && !other.idle()) {
    Event event(driver_, other.device());
    event.record(other);
    wait(event);
  }
}

void Stream::place(std::span<const int32_t> cores) const {
  if (handle_ != nullptr) {
    offer("stream_place", driver_.api().stream_place, cores.data(), cores.size());
  }
}

void Stream::copy(PinionCopyKind kind, void* to, const void* from, size_t bytes) const {
  if (bytes > 0 && !offer("copy", driver_.api().copy, kind, to, from, bytes)) {
    driver_.check(PINION_UNSUPPORTED, "copy");
  }
}

void Stream::copy_now(PinionCopyKind kind, void* to, const void* from, size_t bytes) const {
  if (bytes > 0) {
    synchronize();
    driver_.check(driver_.api().copy(device_, nullptr, kind, to, from, bytes), "copy");
  }
}

Event::Event(const Driver& driver, int32_t device, bool timed) : driver_(driver), device_(device) {
  if (driver_.asynchronous()) {
    const uint32_t flags = timed ? uint32_t{PINION_EVENT_TIMING} : 0;
    driver_.check(driver_.api().event_create(device_, flags, &handle_), "event_create");
  }
}

Event::~Event() {
  if (handle_ != nullptr) {
    driver_.deferred_frees().attempt([&driver = driver_, device = device_, handle = handle_] {
      driver.check(driver.api().event_destroy(device, handle), "event_destroy");
    });
  }
}

void Event::record(const Stream& stream) {
  delay_ = stream.alarm_.left();
  alarm_.set(delay_);
  if (handle_ != nullptr) {
    driver_.check(driver_.api().event_record(device_, handle_, stream.handle()), "event_record");
  }
}

bool Event::reached() const {
  int32_t done = 1;
  if (handle_ != nullptr) {
    driver_.check(driver_.api().event_query(device_, handle_, &done), "event_query");
  }
  return done != 0 && alarm_.left().count() == 0;
}

void Event::wait() const {
  if (handle_ != nullptr) {
    driver_.check(driver_.api().event_synchronize(device_, handle_), "event_synchronize");
  }
  alarm_.wait();
}

double Event::milliseconds_until(const Event& end) const {
  const auto elapsed = driver_.api().event_elapsed;
  double milliseconds = 0;
  if (handle_ == nullptr || elapsed == nullptr ||
      !driver_.handled(elapsed(device_, handle_, end.handle_, &milliseconds), "event_elapsed")) {
    throw DriverError(PINION_UNSUPPORTED,
                      "driver '" + std::string(driver_.api().name) +
                          "' cannot time events; synchronize and use a host clock");
  }
  return milliseconds + std::chrono::duration<double, std::milli>(end.delay_ - delay_).count();
}

}  // namespace pinion
