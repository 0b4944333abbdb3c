// pinion-conformance: checks a driver against pinion/driver.h, and Pinion's allocators over it.
#include <gtest/gtest.h>

#include <exception>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "tests/conformance/subject.h"

namespace {

constexpr const char* kUsage =
    "usage: pinion-conformance --driver NAME_OR_PATH [--devices N] [--option NAME=VALUE]... "
    "[--exhaustive] [--gtest_...]\n";

pinion::Options parse(const std::vector<std::string>& arguments) {
  pinion::Options options{.driver = ""};
  for (size_t i = 0; i < arguments.size(); i += 2) {
    const std::string& flag = arguments[i];
    const std::string value = i + 1 < arguments.size() ? arguments[i + 1] : "";
    const size_t equals = value.find('=');
    if (flag == "--driver") {
      options.driver = value;
    } else if (flag == "--devices" && !value.empty() && value.size() < 9 &&
               value.find_first_not_of("0123456789") == std::string::npos) {
      options.devices = std::stoi(value);
    } else if (flag == "--option" && equals != std::string::npos) {
      options.driver_options[value.substr(0, equals)] = value.substr(equals + 1);
    } else {
      throw std::invalid_argument(
          std::string("cannot understand: ").append(flag).append(" ").append(value));
    }
  }
  if (options.driver.empty()) {
    throw std::invalid_argument("name a driver");
  }
  return options;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc == 2 && std::string(argv[1]) == "--help") {
      std::cout << kUsage;
      return 0;
    }
    testing::InitGoogleTest(&argc, argv);
    std::vector<std::string> arguments(argv + 1, argv + argc);
    const bool exhaustive = std::erase(arguments, "--exhaustive") > 0;
    pinion::conformance::open_subject(parse(arguments), exhaustive);
  } catch (const std::exception& error) {
    std::cerr << "pinion-conformance: " << error.what() << '\n' << kUsage;
    return 2;
  }
  const int result = RUN_ALL_TESTS();
  pinion::conformance::close_subject();
  return result;
}
