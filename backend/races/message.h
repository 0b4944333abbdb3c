#pragma once

#include <string>

#include "backend/races/history.h"

namespace pinion::races {

using StreamName = std::string (*)(StreamId stream);

// Describes both accesses, and the call that would order them.
std::string describe(const Race& race, StreamName name);

}  // namespace pinion::races
