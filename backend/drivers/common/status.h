// Turns a driver's exceptions into statuses and messages.
#pragma once

#include <pinion/driver.h>

#include <cstdio>
#include <exception>
#include <new>
#include <stdexcept>
#include <string>

namespace pinion::drivers {

class Failure : public std::runtime_error {
 public:
  Failure(PinionStatus status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  [[nodiscard]] PinionStatus status() const { return status_; }

 private:
  PinionStatus status_;
};

// Not a std::string, which would already be destroyed for a call late in a thread's exit.
inline thread_local char error_message[256];

inline const char* last_error() {
  return error_message;
}

template <class Body>
PinionStatus to_status(const Body& body) noexcept {
  const auto fail = [](PinionStatus status, const char* message) {
    (void)std::snprintf(error_message, sizeof(error_message), "%s", message);
    return status;
  };
  try {
    body();
    return PINION_OK;
  } catch (const Failure& error) {
    return fail(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return fail(PINION_OUT_OF_MEMORY, "there is no more memory to give");
  } catch (const std::invalid_argument& error) {
    return fail(PINION_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return fail(PINION_ERROR, error.what());
  }
}

}  // namespace pinion::drivers
