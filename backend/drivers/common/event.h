// An event: the latest mark recorded in a queue, and optionally when it was reached.
#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "backend/drivers/common/work_queue.h"

namespace pinion::drivers {

class Event {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Event(bool timed) : timed_(timed) {}

  void record(WorkQueue& queue) {
    std::shared_ptr<Clock::time_point> time;
    if (timed_) {
      time = std::make_shared<Clock::time_point>(Clock::now());
      if (!queue.idle()) {
        queue.push([time] { *time = Clock::now(); });
      }
    }
    const std::scoped_lock lock(mutex_);
    mark_ = queue.mark();
    time_ = std::move(time);
  }

  Mark mark() {
    const std::scoped_lock lock(mutex_);
    return mark_;
  }

  Clock::time_point time() {
    const std::scoped_lock lock(mutex_);
    if (!time_ || !mark_.reached()) {
      throw std::invalid_argument(
          "both events must be made with timing, recorded and reached; synchronize first");
    }
    return *time_;
  }

 private:
  const bool timed_;
  std::mutex mutex_;  // guards all below
  Mark mark_;
  std::shared_ptr<Clock::time_point> time_;  // written by the queue before mark_ is reached
};

}  // namespace pinion::drivers
