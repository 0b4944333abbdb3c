// The pinned pool, as PyTorch's host allocator for the device.
#pragma once

#include <c10/core/Allocator.h>
#include <pinion/pinned_pool.h>

#include "backend/runtime/pinned_space.h"

namespace pinion {

// Makes no driver call. False in a forked child, which does not inherit page locks.
bool is_pinned_address(const void* address);

// pinned_space(), for new pinning. CUDA pins in the context of a GPU in use, so if none is in use,
// this initialises the current device. Otherwise every rank would get a context on GPU 0.
PinnedSpace& space_for_pinning();

// Works before registration too.
c10::Allocator* pinned_allocator();

void install_pinned_allocator();

}  // namespace pinion
