// The library's side of calls.h. It is part of libpinion_torch, and only in a build with Python.
#include "python_ext/calls.h"

#include <memory>

namespace pinion {

const PythonCalls& python_calls() {
  static const PythonCalls table = [] {
    PythonCalls calls{.addresses = {},
                      .set_wait_wrapper = set_wait_wrapper,
                      .start_race_check = [](race_check::Locate locate) {
                        return std::function([check = std::make_shared<RaceCheck>(locate)] {
                          return check->finish();
                        });
                      }};
    const auto add = [&](const char* /*name*/, auto lambda) {
      calls.addresses.push_back(reinterpret_cast<void (*)()>(+lambda));
    };
    python::list_quick_calls(add);
    python::list_blocking_calls(add);
    return calls;
  }();
  return table;
}

}  // namespace pinion
