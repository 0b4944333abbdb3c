// Clean-up that failed where nothing may throw. It is tried again, and its error is not lost.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <mutex>
#include <utility>
#include <vector>

namespace pinion {

class DeferredFrees {
 public:
  // Runs the task. If it throws, it is kept, with all that it owns, for retry().
  template <class Task>
  void attempt(Task task) noexcept {
    try {
      task();
    } catch (...) {
      const std::scoped_lock lock(mutex_);
      tasks_.emplace_back(std::move(task));
      error_ = std::current_exception();
      pending_ = true;
    }
  }

  // Attempts the kept tasks again, and then throws the latest error if there was one.
  void retry() {
    if (!pending_) {
      return;
    }
    std::vector<std::function<void()>> tasks;
    std::exception_ptr error;
    {
      const std::scoped_lock lock(mutex_);
      pending_ = false;
      tasks.swap(tasks_);
      error = std::exchange(error_, nullptr);
    }
    for (auto& task : tasks) {
      attempt(std::move(task));
    }
    if (error) {
      std::rethrow_exception(error);
    }
  }

 private:
  std::mutex mutex_;  // guards all below; pending_ may be read without it
  std::vector<std::function<void()>> tasks_;
  std::exception_ptr error_;
  std::atomic<bool> pending_ = false;
};

}  // namespace pinion
