// Tells a listener of each call that would make the host wait on CUDA, though it does not say so.
#pragma once

#include <atomic>
#include <string>
#include <string_view>

namespace pinion::sync_check {

// It gets the program's line and the cause, and may throw to refuse the call.
using Listener = void (*)(const std::string& line, std::string_view cause);
extern std::atomic<Listener> listener;

inline bool active() noexcept {
  return listener.load(std::memory_order_relaxed) != nullptr;
}

// PyTorch swallows what an observer of operators throws. So the observer leaves its finding here,
// and the kernel passes it on when it asks for its stream. The text must never be freed.
void defer(std::string_view cause);
void tell_deferred();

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

}  // namespace pinion::sync_check
