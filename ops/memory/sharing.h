#pragma once

#include <c10/core/Storage.h>

#include "backend/runtime/internal_api.h"

namespace pinion {

// Copies `storage` into `shared`, which has the same size, and swaps their memory. Lookups in
// progress finish on the old memory. Does nothing if another thread has moved `storage` meanwhile.
PINION_INTERNAL void move_storage(const c10::Storage& storage, const c10::Storage& shared);

}  // namespace pinion
