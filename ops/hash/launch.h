// Runs a hash kernel where its memory is.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>

#include "backend/hash/cpu_kernels.h"
#include "backend/runtime/hash_tables.h"
#include "backend/torch/guard.h"
#include "backend/torch/process_state.h"
#include "backend/torch/threads.h"

namespace pinion::hash {

// Returns the first position whose key also stands earlier, or -1.
inline int64_t launch_build(c10::Device device, const PinionHashBuild& build) {
  return device.is_cpu() ? cpu_build(build, torch_threads())
                         : build_table(runtime(), current_stream(device), build);
}

inline void launch_lookup(c10::Device device, const PinionHashLookup& lookup) {
  if (device.is_cpu()) {
    cpu_lookup(lookup, torch_threads());
  } else {
    look_up(runtime(), current_stream(device), lookup);
  }
}

}  // namespace pinion::hash
