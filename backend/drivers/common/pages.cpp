#include "backend/drivers/common/pages.h"

#include <pinion/driver.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <new>
#include <system_error>

namespace pinion::drivers {
namespace {

constexpr size_t kHugePage = size_t{2} << 20U;

size_t page_size() {
  return static_cast<size_t>(sysconf(_SC_PAGESIZE));
}

}  // namespace

void* map_pages(size_t bytes) {
  if (bytes > SIZE_MAX / 2) {
    throw std::bad_alloc();
  }
  // Huge pages need an aligned range: map more, then cut off both ends.
  const size_t size = (bytes + page_size() - 1) / page_size() * page_size();
  const size_t slack = size >= kHugePage ? kHugePage : 0;
  void* mapping =
      mmap(nullptr, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    throw std::bad_alloc();
  }
  if (slack == 0) {
    return mapping;
  }
  const size_t head = -reinterpret_cast<uintptr_t>(mapping) % kHugePage;
  std::byte* address = static_cast<std::byte*>(mapping) + head;
  if (head != 0) {
    munmap(mapping, head);
  }
  munmap(address + size, slack - head);
  madvise(address, size, MADV_HUGEPAGE);  // only a hint
  return address;
}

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

size_t physical_memory() {
  return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * page_size();
}

}  // namespace pinion::drivers
