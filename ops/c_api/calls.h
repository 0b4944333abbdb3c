// Argument checks and exception handling that all functions of the C API share.
#pragma once

#include <c10/util/Exception.h>
#include <pinion/c_api.h>

namespace pinion::c_api {

// Stores the current exception's message for pinion_last_error(), and returns its status.
PinionStatus report_exception() noexcept;

template <class Body>
PinionStatus guarded(const Body& body) noexcept {
  try {
    body();
    return PINION_OK;
  } catch (...) {
    return report_exception();
  }
}

template <class T>
T* required(T* pointer, const char* name) {
  TORCH_CHECK_VALUE(pointer != nullptr, "`", name, "` must not be NULL");
  return pointer;
}

}  // namespace pinion::c_api
