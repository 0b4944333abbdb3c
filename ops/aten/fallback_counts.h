// How often each operator has had to stage its tensors through host memory.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace pinion {

void count_staged_call(const std::string& operator_name);

std::map<std::string, int64_t> fallback_counts();

}  // namespace pinion
