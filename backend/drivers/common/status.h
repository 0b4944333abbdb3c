// Helpers for C++ drivers: converting exceptions to statuses, and a blank function table.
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

// A table with the version, the name and last_error filled in.
constexpr PinionDriver blank_driver(const char* name) {
  PinionDriver driver{};
  driver.struct_size = sizeof(driver);
  driver.abi_major = PINION_ABI_MAJOR;
  driver.abi_minor = PINION_ABI_MINOR;
  driver.name = name;
  driver.last_error = last_error;
  return driver;
}

// For a driver that has no options.
inline void refuse_options(const PinionConfig& config) {
  if (config.option_count > 0) {
    throw std::invalid_argument("unknown option '" + std::string(config.options[0].name) +
                                "'; this driver has none of its own");
  }
}

}  // namespace pinion::drivers
