// Notices when the host uses memory without an operator, by protecting its pages. The access is
// reported and then allowed, so the program runs on with the right data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

namespace pinion::races::page_watch {

// Called on the thread that is about to use a protected page, perhaps from a signal handler.
// `writes` is false where that is not known.
using Listener = void (*)(const void* address, size_t bytes, bool writes);

// Until stop(), when no Hold may be left but loans.
void start(Listener listener);
void stop();
bool is_on();

// Protects again the pages that were opened for an access.
void rearm();

// While it lives, it decides how the pages that hold these bytes are protected. They must be
// readable and writable otherwise.
class Hold {
 public:
  // Of several holds on a page, the last kind in this list wins.
  enum class Kind : uint8_t {
    kWatchWrites,
    kWatchAll,
    kLoan,  // not protected, for an access that has been reported or is Pinion's own
  };

  Hold() = default;
  Hold(Kind kind, intptr_t start, intptr_t end);
  ~Hold();
  Hold(Hold&& other) noexcept : id_(std::exchange(other.id_, 0)) {}
  Hold& operator=(Hold&& other) noexcept {
    std::swap(id_, other.id_);
    return *this;
  }

 private:
  uint64_t id_ = 0;
};

// Reports a system call's use of a buffer. The call would fail on a protected page, without a
// signal, so keep the result until it returns.
Hold lend_to_system(const void* address, size_t bytes, bool writes);

intptr_t page_size();

}  // namespace pinion::races::page_watch
