// Keeps an embedding's rows in place while a lookup, a backward pass or an optimizer step uses
// them.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "backend/runtime/table_locks.h"

namespace pinion {

// A readers-writer lock whose read guards can move between threads, as a backward pass does. In a
// forked child it is unlocked, and no change is half done.
class UseLock : public std::enable_shared_from_this<UseLock> {
 public:
  // Ends when it is released or destroyed, on any thread.
  struct ReadGuard {
    void release() { token.reset(); }

    std::shared_ptr<void> token;
  };

  // Waits for a writer. Also lets waiting writers go first, unless they may be waiting for the
  // caller: if this thread has a guard already, or with `urgent`.
  std::shared_ptr<ReadGuard> read_guard(bool urgent);

  // Exclusive and re-entrant. It ends this thread's read guards, so that an optimizer's closure can
  // admit ids.
  // A writer that waits for long calls `while_waiting` now and then, which may end stale guards,
  // and must not throw.
  void lock(const std::function<void()>& while_waiting = {});
  // The same, if that needs no wait.
  bool try_lock();
  void unlock();

 private:
  struct Reader {
    uint64_t number;
    std::thread::id thread;
  };

  std::unique_lock<std::mutex> enter();
  template <class Ready>
  void wait_until(std::unique_lock<std::mutex>& entered, const Ready& ready,
                  const std::function<void()>& while_waiting = {});
  void wake();
  void end_read(uint64_t number) noexcept;

  ChangeLock against_forks_;
  std::atomic<uint32_t> wakes_ = 0;

  // fork_safe_mutex() guards these.
  uint64_t generation_ = 0;
  std::vector<Reader> readers_;
  uint64_t guards_given_ = 0;
  std::thread::id writer_;
  int depth_ = 0;
  int waiting_writers_ = 0;
};

}  // namespace pinion
