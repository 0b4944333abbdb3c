// Memory straight from the kernel.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pinion::drivers {

// On huge pages where the size and the system allow. Throws std::bad_alloc.
void* map_pages(size_t bytes);

// Also unlocks them.
void unmap_pages(void* address, size_t bytes);

// Locks all of the range in RAM, or none of it. Returns the flags that say which.
uint32_t lock_pages(void* address, size_t bytes);

void unlock_pages(void* address, size_t bytes);

size_t physical_memory();

}  // namespace pinion::drivers
