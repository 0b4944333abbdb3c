// The pinned pool, as PyTorch's host allocator for the device.
#pragma once

#include <c10/core/Allocator.h>

#include <cstddef>

namespace pinion {

struct PinnedStats {
  size_t requested_bytes = 0;  // of live tensors
  size_t reserved_bytes = 0;   // live or cached
  size_t locked_bytes = 0;     // the part of that which is locked in RAM
  size_t peak_requested_bytes = 0;
  size_t peak_reserved_bytes = 0;
};

PinnedStats pinned_stats();

void trim_pinned();

// Makes no driver call. False in a forked child, which inherits no locks.
bool is_pinned_address(const void* address);

// Works before registration too.
c10::Allocator* pinned_allocator();

void install_pinned_allocator();

}  // namespace pinion
