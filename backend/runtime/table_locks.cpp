#include "backend/runtime/table_locks.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <shared_mutex>
#include <stdexcept>

namespace pinion {
namespace {

constexpr uint32_t kWriter = 1U << 31U;

// This thread's recursion counts for a gate.
struct Holds {
  uint32_t shared = 0;
  uint32_t exclusive = 0;
};

thread_local std::array<Holds, 2> gate_holds;

std::atomic<void (*)(const std::function<void()>&)> wait_wrapper = nullptr;

// A condition variable would need a mutex, which a thread could be holding at a fork.
void futex(std::atomic<uint32_t>& word, int operation, uint32_t value) {
  syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
}

void lock_process_mutex(ProcessMutex& shared) {
  int status = pthread_mutex_lock(&shared.mutex);
  if (status == EOWNERDEAD && shared.holder != shared.owner) {  // dead holder was only a reader
    status = pthread_mutex_consistent(&shared.mutex);
  } else if (status == EOWNERDEAD) {
    pthread_mutex_unlock(&shared.mutex);  // left inconsistent, so all later locks fail too
  }
  if (status != 0) {
    throw std::runtime_error(
        "the process that shared this map died, possibly in the middle of a change");
  }
  shared.holder = getpid();
}

}  // namespace

template <class Ready>
uint32_t Gate::wait_until(const Ready& ready) {
  uint32_t state = state_;
  for (; !ready(state); state = state_) {
    const auto wait = [&] { futex(state_, FUTEX_WAIT_PRIVATE, state); };
    const auto wrapper = wait_wrapper.load();
    wrapper != nullptr ? wrapper(wait) : wait();
  }
  return state;
}

void Gate::lock_shared() {
  Holds& holds = gate_holds[index_];
  if (holds.shared++ > 0) {
    return;
  }
  const auto open = [&](uint32_t state) { return state < kWriter || holds.exclusive > 0; };
  for (uint32_t state = wait_until(open); !state_.compare_exchange_weak(state, state + 1);) {
    state = wait_until(open);
  }
}

void Gate::unlock_shared() {
  if (--gate_holds[index_].shared == 0 && state_-- >= kWriter) {
    futex(state_, FUTEX_WAKE_PRIVATE, INT_MAX);
  }
}

void Gate::lock() {
  Holds& holds = gate_holds[index_];
  if (holds.exclusive++ > 0) {
    return;
  }
  while (state_.fetch_or(kWriter) >= kWriter) {
    wait_until([](uint32_t state) { return state < kWriter; });
  }
  wait_until([&](uint32_t state) { return state == kWriter + (holds.shared > 0 ? 1 : 0); });
}

void Gate::unlock() {
  if (--gate_holds[index_].exclusive == 0) {
    state_ &= ~kWriter;
    futex(state_, FUTEX_WAKE_PRIVATE, INT_MAX);
  }
}

// Held shared with every ChangeLock. It is separate from memory_gate(), so that lookups go on while
// a fork waits for a long change.
Gate& change_gate() {
  static constinit Gate gate(0);
  return gate;
}

Gate& memory_gate() {
  static constinit Gate gate(1);
  return gate;
}

void pause_tables() {
  change_gate().lock();
  memory_gate().lock();
}

void resume_tables() {
  memory_gate().unlock();
  change_gate().unlock();
}

void set_wait_wrapper(void (*wrapper)(const std::function<void()>& wait)) {
  wait_wrapper = wrapper;
}

std::mutex& fork_safe_mutex() {
  static constinit std::mutex mutex;
  return mutex;
}

ProcessMutex::ProcessMutex() : owner(getpid()) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&mutex, &attributes);
  pthread_mutexattr_destroy(&attributes);
}

void ChangeLock::lock() {
  std::shared_lock gate(change_gate());
  std::unique_lock local(mutex_);
  if (depth_ == 0 && shared_ != nullptr) {
    lock_process_mutex(*shared_);
    held_ = shared_;
  }
  ++depth_;
  local.release();
  gate.release();
}

void ChangeLock::unlock() {
  if (--depth_ == 0 && held_ != nullptr) {
    held_->holder = 0;
    pthread_mutex_unlock(&std::exchange(held_, nullptr)->mutex);
  }
  mutex_.unlock();
  change_gate().unlock_shared();
}

bool ChangeLock::owns_process_mutex() const {
  return shared_ != nullptr && shared_->owner == getpid();
}

}  // namespace pinion
