// Locks and frees the memory of map_pages().
#pragma once

#include <cstddef>
#include <cstdint>

#include "allocator/pages.h"

namespace pinion::drivers {

// Also unlocks the pages.
void unmap_pages(void* address, size_t bytes);

// Locks all of the range in RAM, or none of it. Returns 0 or PINION_ALLOCATION_UNLOCKED.
uint32_t lock_pages(void* address, size_t bytes);

void unlock_pages(void* address, size_t bytes);

}  // namespace pinion::drivers
