// Runs a hash kernel where its memory is: on the CPU, or through the driver's hash extension.
#pragma once

#include <c10/core/Device.h>
#include <pinion/hash_extension.h>

#include <cstdint>

namespace pinion::hash {

// Returns the first position whose key also stands earlier, or -1.
int64_t launch_build(c10::Device device, const PinionHashBuild& build);

void launch_lookup(c10::Device device, const PinionHashLookup& lookup);

}  // namespace pinion::hash
