// Pinning in place, by storage.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/pinning.h>

#include "backend/runtime/internal_api.h"

namespace pinion {

// The pin goes into the storage's DataPtr, so it ends when the memory is freed or replaced.
PINION_INTERNAL void pin_storage(const c10::Storage& storage);
PINION_INTERNAL void unpin_storage(const c10::Storage& storage);

// Keeps the storage pinned while the returned tensor lives, and leaves its DataPtr alone.
PINION_INTERNAL at::Tensor hold_pinned(const c10::Storage& storage);

// Whether pin_storage() has pinned it.
bool is_pinned_in_place(const c10::Storage& storage);
PINION_INTERNAL bool is_pinned_storage(const c10::Storage& storage);

}  // namespace pinion
