// Locks and frees the memory of map_pages().
#pragma once

#include <pinion/driver.h>

#include <cerrno>
#include <system_error>

#include "allocator/pages.h"

namespace pinion::drivers {

// Also unlocks the pages.
inline void unmap_pages(void* address, size_t bytes) {
  if (munmap(address, bytes) != 0) {
    throw std::system_error(errno, std::generic_category(), "munmap");
  }
}

// Locks all of the range in RAM, or none of it. Returns 0 or PINION_ALLOCATION_UNLOCKED.
inline uint32_t lock_pages(void* address, size_t bytes) {
  if (mlock(address, bytes) == 0) {
    return 0;
  }
  munlock(address, bytes);  // a failed mlock can leave a part locked
  return PINION_ALLOCATION_UNLOCKED;
}

}  // namespace pinion::drivers
