// The locks that keep tables consistent across threads, forks and processes.
//
// The lock order is: a ChangeLock, then memory_gate(), then fork_safe_mutex().
#pragma once

#include <pthread.h>
#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

#include "backend/runtime/internal_api.h"

namespace pinion {

// A readers-writer lock that prefers writers, is re-entrant, and can be held across fork().
class Gate {
 public:
  void lock_shared();
  void unlock_shared();
  void lock();
  void unlock();

 private:
  friend Gate& change_gate();
  friend Gate& memory_gate();

  explicit constexpr Gate(int index) : index_(index) {}

  template <class Ready>
  uint32_t wait_until(const Ready& ready);

  int index_;                        // of this gate's thread-local counts
  std::atomic<uint32_t> state_ = 0;  // the writer's bit, and the number of readers
};

// Held shared while reading a table or its values, and exclusively to move their memory.
Gate& memory_gate();

// Waits for the changes and lookups in progress, and holds back new ones until resume_tables().
// Call it before fork(), and resume in both processes. Calls may nest.
PINION_INTERNAL void pause_tables();
PINION_INTERNAL void resume_tables();

// From now on, every wait at a gate runs inside `wrapper`. Python uses it to release the GIL.
PINION_INTERNAL void set_wait_wrapper(void (*wrapper)(const std::function<void()>& wait));

// For critical sections that never block. It is held across every fork().
PINION_INTERNAL std::mutex& fork_safe_mutex();

// A value that readers copy without waiting for the change that is about to replace it.
template <class T>
class Published {
 public:
  explicit Published(T value) : value_(std::make_shared<const T>(std::move(value))) {}

  [[nodiscard]] std::shared_ptr<const T> get() const {
    const std::scoped_lock lock(fork_safe_mutex());
    return value_;
  }

  void set(T value) {
    auto other = std::make_shared<const T>(std::move(value));  // frees the old one after unlocking
    const std::scoped_lock lock(fork_safe_mutex());
    value_.swap(other);
  }

 private:
  std::shared_ptr<const T> value_;
};

// Lives in shared memory, beside a table that several processes map.
struct ProcessMutex {
  ProcessMutex();  // makes this process the owner

  pthread_mutex_t mutex{};
  pid_t owner;
  pid_t holder = 0;
};

// Held to change a table, or to read all of it. It is re-entrant, and pause_tables() waits for it.
class ChangeLock {
 public:
  // Throws std::runtime_error if the owner of the ProcessMutex died while holding it.
  void lock();
  void unlock();

  // These two need the lock. Once a ProcessMutex is set, locking also excludes other processes.
  void set_process_mutex(std::shared_ptr<ProcessMutex> mutex) { shared_ = std::move(mutex); }
  [[nodiscard]] bool owns_process_mutex() const;

 private:
  std::recursive_mutex mutex_;  // guards the other members
  int depth_ = 0;
  std::shared_ptr<ProcessMutex> shared_;
  std::shared_ptr<ProcessMutex> held_;  // what the outermost lock() took
};

}  // namespace pinion
