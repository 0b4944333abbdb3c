#pragma once

#include <pinion/register.h>

#include <optional>
#include <string>
#include <vector>

#include "backend/runtime/internal_api.h"

namespace pinion {

// register_backend(), but returns its warnings instead of giving them.
PINION_INTERNAL std::vector<std::string> register_quietly(const Options& options,
                                                          const std::optional<std::string>& name);

}  // namespace pinion
