#pragma once

#include <pinion/register.h>

#include <optional>
#include <string>
#include <vector>

namespace pinion {

// register_backend(), but returns its warnings instead of giving them.
std::vector<std::string> register_quietly(const Options& options,
                                          const std::optional<std::string>& name);

}  // namespace pinion
