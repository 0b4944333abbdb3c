// Checks the program for races on device and pinned memory, by watching every thread's operators.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "backend/runtime/internal_api.h"
#include "backend/torch/race_check.h"

namespace pinion {

// Checks from construction until finish(). Several checks may overlap.
class RaceCheck {
 public:
  PINION_INTERNAL explicit RaceCheck(race_check::Locate locate);
  PINION_INTERNAL ~RaceCheck();
  RaceCheck(const RaceCheck&) = delete;
  RaceCheck& operator=(const RaceCheck&) = delete;

  // Ends the check, and describes each race.
  PINION_INTERNAL std::vector<std::string> finish();

 private:
  size_t started_;
  bool finished_ = false;
};

}  // namespace pinion
