// Failures are exceptions inside the driver, and become a status and a message at the C interface.
#pragma once

#include <CL/cl.h>
#include <pinion/driver.h>

#include <stdexcept>
#include <string>

namespace pinion::drivers::opencl {

class Failure : public std::runtime_error {
 public:
  Failure(PinionStatus status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  [[nodiscard]] PinionStatus status() const { return status_; }

 private:
  PinionStatus status_;
};

// Throws the Failure that stands for an OpenCL error.
[[noreturn]] void fail(cl_int error, const std::string& call);

inline void check(cl_int error, const char* call) {
  if (error != CL_SUCCESS) {
    fail(error, call);
  }
}

// Calls one of OpenCL's functions that return an object, and take the error's address last.
template <class Function, class... Arguments>
auto create(const char* call, Function* function, Arguments... arguments) {
  cl_int error = CL_SUCCESS;
  auto* object = function(arguments..., &error);
  check(error, call);
  return object;
}

// Stores the current exception's message for last_error(), and returns its status.
PinionStatus report_exception() noexcept;

const char* last_error();

template <class Body>
PinionStatus to_status(const Body& body) noexcept {
  try {
    body();
    return PINION_OK;
  } catch (...) {
    return report_exception();
  }
}

}  // namespace pinion::drivers::opencl
