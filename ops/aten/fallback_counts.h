// How often each operator has had to stage its tensors through host memory.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "backend/runtime/internal_api.h"

namespace pinion {

void count_staged_call(const std::string& operator_name);

PINION_INTERNAL std::map<std::string, int64_t> fallback_counts();

}  // namespace pinion
