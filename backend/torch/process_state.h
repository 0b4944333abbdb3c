// The runtime and the pinned memory that serve PyTorch in this process, and what fork() does to
// them. Neither is ever destroyed: tensors may be freed until the very end.
#pragma once

#include <c10/core/Device.h>

#include <memory>

#include "backend/runtime/internal_api.h"
#include "backend/runtime/pinned_space.h"
#include "backend/runtime/runtime.h"

namespace pinion {

// Installs `runtime` for the process, and makes its driver the source of pinned memory. Do not call
// it again after a success. If it throws, nothing has changed.
void install_runtime(std::unique_ptr<Runtime> runtime, const Options& options);

// Throws before registration, and in a forked child.
PINION_INTERNAL Runtime& runtime();

// Before registration this uses the `cuda` driver where there is a GPU, and else the default one.
// Throws in a forked child.
PINION_INTERNAL PinnedSpace& pinned_space();

// Null until installed. A forked child may only read the pools' bookkeeping, because the driver's
// threads do not exist there.
PINION_INTERNAL Runtime* installed_runtime() noexcept;
PinnedSpace* installed_pinned_space() noexcept;

// Whether this process was forked from one that had a runtime or a pinned space.
PINION_INTERNAL bool in_forked_child() noexcept;

// Whether the CPU may not touch this device's memory.
inline bool is_opaque(c10::Device device) {
  return !runtime().device(device.index()).cpu_addressable();
}

// From now on, fork() waits until the pools and the tables are consistent.
PINION_INTERNAL void watch_forks();

}  // namespace pinion
