#pragma once

#include <pinion/register.h>

#include <optional>
#include <string>
#include <vector>

#include "backend/runtime/internal_api.h"

namespace pinion {

// Like register_backend(), but returns its warnings instead of emitting them.
PINION_INTERNAL std::vector<std::string> register_quietly(const Options& options,
                                                          const std::optional<std::string>& name);

}  // namespace pinion
