// Tells a listener of each call that would make the host wait on CUDA, though it does not say so.
#pragma once

#include <atomic>
#include <exception>
#include <string_view>

#include "backend/races/report.h"
#include "backend/runtime/internal_api.h"

namespace pinion::sync_check {

// It gets the place in the program and the cause, and may throw to refuse the call.
using Listener = void (*)(const races::Place& place, std::string_view cause);
extern std::atomic<Listener> listener;

inline bool active() noexcept {
  return listener.load(std::memory_order_relaxed) != nullptr;
}

// Does nothing unless there is a listener.
void tell(std::string_view cause);

// PyTorch swallows what an observer of operators throws. So the observer leaves the refusal here,
// and it is thrown when the kernel asks for its stream.
std::exception_ptr exchange_refusal(std::exception_ptr next);
void throw_refusal();

// For Pinion's own calls, whose steps depend on the driver. While it lives, what this thread does
// is not reported. `cause` is instead, unless it is empty, as the call does not wait on CUDA.
class Declared {
 public:
  explicit Declared(std::string_view cause = {});
  ~Declared();
  Declared(const Declared&) = delete;
  Declared& operator=(const Declared&) = delete;

 private:
  bool counts_;
};

// For a thread of Pinion's own that works ahead, whose waits do not hold the program up.
PINION_INTERNAL void allow_on_this_thread();

}  // namespace pinion::sync_check
