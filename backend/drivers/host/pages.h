// Memory straight from the kernel.
#pragma once

#include <cstddef>

namespace pinion::host {

// On huge pages where the size and the system allow. Throws std::bad_alloc.
void* map_pages(size_t bytes);

// Also unlocks them.
void unmap_pages(void* address, size_t bytes);

// Locks all of the range in RAM, or none of it.
bool lock_pages(void* address, size_t bytes);

size_t physical_memory();

}  // namespace pinion::host
