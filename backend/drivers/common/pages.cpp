#include "backend/drivers/common/pages.h"

#include <pinion/driver.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstdint>
#include <system_error>

namespace pinion::drivers {

void unmap_pages(void* address, size_t bytes) {
  if (munmap(address, bytes) != 0) {
    throw std::system_error(errno, std::generic_category(), "munmap");
  }
}

uint32_t lock_pages(void* address, size_t bytes) {
  if (mlock(address, bytes) == 0) {
    return 0;
  }
  unlock_pages(address, bytes);  // a failed mlock can leave a part locked
  return PINION_ALLOCATION_UNLOCKED;
}

void unlock_pages(void* address, size_t bytes) {
  munlock(address, bytes);
}

}  // namespace pinion::drivers
