// The errors of backend/files/errors.h, as the kinds that LibTorch's users catch.
#pragma once

#include <c10/util/Exception.h>

#include "backend/files/errors.h"

namespace pinion {

struct FileError : c10::Error {
  explicit FileError(const SystemError& error) : c10::Error(error.what()), cause(error) {}

  SystemError cause;
};

template <class Action>
decltype(auto) with_torch_errors(const Action& action) {
  try {
    return action();
  } catch (const SystemError& error) {
    throw FileError(error);
  } catch (const std::invalid_argument& error) {
    C10_THROW_ERROR(ValueError, error.what());
  } catch (const std::runtime_error& error) {
    C10_THROW_ERROR(Error, error.what());
  }
}

}  // namespace pinion
