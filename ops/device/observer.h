// Watches every thread's operators, for the checks of races and of hidden waits.
#pragma once

#include <string>
#include <vector>

#include "backend/runtime/internal_api.h"
#include "backend/torch/race_check.h"
#include "backend/torch/sync_check.h"

namespace pinion {

// Checks from construction until stop(). Several checks may overlap.
class RaceCheck {
 public:
  PINION_INTERNAL RaceCheck();
  PINION_INTERNAL ~RaceCheck();
  RaceCheck(const RaceCheck&) = delete;
  RaceCheck& operator=(const RaceCheck&) = delete;

  // Describes each race since the last call. `is_end` is as for race_check::take().
  PINION_INTERNAL std::vector<std::string> take(bool is_end);
  PINION_INTERNAL void stop();

 private:
  race_check::Progress progress_;
  bool stopped_ = false;
};

// Null ends the check.
PINION_INTERNAL void listen_for_waits(sync_check::Listener listener);

}  // namespace pinion
