#include "backend/runtime/use_lock.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>

namespace pinion {

namespace {

// The number of forks between the first process and this one. getpid() would be a system call.
uint64_t generation() {
  static uint64_t forks = 0;
  [[maybe_unused]] static const int kWatches = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks;
}

}  // namespace

std::unique_lock<std::mutex> UseLock::enter() {
  const uint64_t now = generation();
  std::unique_lock entered(fork_safe_mutex());
  if (std::exchange(generation_, now) != now) {  // forked: other threads are gone
    readers_.clear();
    writer_ = {};
    depth_ = waiting_writers_ = 0;
  }
  return entered;
}

template <class Ready>
void UseLock::wait_until(std::unique_lock<std::mutex>& entered, const Ready& ready,
                         const std::function<void()>& while_waiting) {
  for (uint32_t round = 1; !ready(); ++round) {
    const uint32_t seen = wakes_;
    entered.unlock();
    if (while_waiting) {
      std::this_thread::sleep_for(std::chrono::microseconds(round < 100 ? 20 : 1000));
      round < 100 ? void() : while_waiting();
    } else {
      wakes_.wait(seen);
    }
    entered.lock();
  }
}

void UseLock::wake() {
  ++wakes_;
  wakes_.notify_all();
}

void UseLock::end_read(uint64_t number) noexcept {
  const std::scoped_lock entered(fork_safe_mutex());
  std::erase_if(readers_, [&](const Reader& reader) { return reader.number == number; });
  wake();
}

std::shared_ptr<UseLock::ReadGuard> UseLock::read_guard(bool urgent) {
  const std::thread::id self = std::this_thread::get_id();
  std::unique_lock entered = enter();
  urgent |= std::ranges::count(readers_, self, &Reader::thread) > 0;
  wait_until(entered,
             [&] { return writer_ == self || (depth_ == 0 && (urgent || waiting_writers_ == 0)); });
  const uint64_t number = ++guards_given_;
  readers_.push_back({.number = number, .thread = self});
  entered.unlock();
  return std::make_shared<ReadGuard>(
      ReadGuard{{nullptr, [lock = shared_from_this(), number](void*) { lock->end_read(number); }}});
}

void UseLock::lock(const std::function<void()>& while_waiting) {
  const std::thread::id self = std::this_thread::get_id();
  {
    std::unique_lock entered = enter();
    if (writer_ != self) {
      std::erase_if(readers_, [&](const Reader& reader) { return reader.thread == self; });
      ++waiting_writers_;
      wake();
      wait_until(entered, [&] { return depth_ == 0 && readers_.empty(); }, while_waiting);
      --waiting_writers_;
      writer_ = self;
    }
    ++depth_;
  }
  against_forks_.lock();  // taken last: a fork waiting for it would block the readers above
}

bool UseLock::try_lock() {
  const std::thread::id self = std::this_thread::get_id();
  {
    const std::unique_lock entered = enter();
    if (writer_ != self) {
      if (depth_ > 0 ||
          std::ranges::count(readers_, self, &Reader::thread) < std::ssize(readers_)) {
        return false;
      }
      readers_.clear();
      writer_ = self;
    }
    ++depth_;
  }
  against_forks_.lock();
  return true;
}

void UseLock::unlock() {
  against_forks_.unlock();
  const std::scoped_lock entered(fork_safe_mutex());
  if (--depth_ == 0) {
    writer_ = {};
    wake();
  }
}

}  // namespace pinion
