// Implements a stream: tasks run in order on a dedicated thread.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <thread>

namespace pinion::drivers {

// How many of a queue's tasks have finished. Shared, so that Marks can outlive the queue.
class Progress {
 public:
  [[nodiscard]] bool reached(uint64_t tasks) const {
    return finished_.load(std::memory_order_acquire) >= tasks;
  }
  void wait(uint64_t tasks);
  void advance();

 private:
  std::mutex mutex_;  // held to change finished_
  std::condition_variable advanced_;
  std::atomic<uint64_t> finished_ = 0;
};

// A point in a queue's work. The default one is already reached.
struct Mark {
  std::shared_ptr<Progress> progress;
  uint64_t tasks = 0;

  [[nodiscard]] bool reached() const { return !progress || progress->reached(tasks); }
  void wait() const {
    if (progress) {
      progress->wait(tasks);
    }
  }
};

class WorkQueue {
 public:
  WorkQueue() = default;
  // Finishes the queued tasks first.
  ~WorkQueue();
  WorkQueue(const WorkQueue&) = delete;
  WorkQueue& operator=(const WorkQueue&) = delete;

  // The task must not throw. The thread starts with the first task.
  void push(std::function<void()> task);
  // Runs later tasks on these cores. An empty list means the main thread's cores.
  void place(std::span<const int32_t> cores);

  [[nodiscard]] Mark mark() const { return {.progress = progress_, .tasks = pushed_}; }
  [[nodiscard]] bool idle() const { return progress_->reached(pushed_); }
  void drain() const { progress_->wait(pushed_); }

 private:
  void work();

  const std::shared_ptr<Progress> progress_ = std::make_shared<Progress>();

  std::mutex mutex_;  // guards all below; pushed_ may be read without it
  std::condition_variable wake_;
  std::deque<std::function<void()>> tasks_;
  std::atomic<uint64_t> pushed_ = 0;
  bool closing_ = false;
  std::thread worker_;
};

}  // namespace pinion::drivers
