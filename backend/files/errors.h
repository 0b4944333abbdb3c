// What the code below LibTorch throws, besides std::invalid_argument for bad input.
#pragma once

#include <filesystem>
#include <sstream>
#include <stdexcept>
#include <string>
#include <system_error>

namespace pinion {

template <class... Parts>
std::string joined(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
void require(bool condition, const Parts&... fault) {
  if (!condition) [[unlikely]] {
    throw std::invalid_argument(joined(fault...));
  }
}

// The system has refused an operation on a file.
struct SystemError : std::runtime_error {
  SystemError(const char* action, const std::filesystem::path& file, int error)
      : std::runtime_error(
            joined("cannot ", action, " ", file, ": ", std::generic_category().message(error))),
        number(error),
        path(file) {}

  int number;  // errno
  std::filesystem::path path;
};

// A file that may yet become whole, as one that is being copied.
struct CutShort : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

}  // namespace pinion
