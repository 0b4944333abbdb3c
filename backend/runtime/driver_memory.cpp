#include "backend/runtime/driver_memory.h"

#include <pinion/pool.h>

#include "backend/runtime/stream.h"

namespace pinion {

static_assert(PINION_ALIGNMENT % Pool::kAlignment == 0);

namespace {

thread_local std::string last_refusal;

}  // namespace

void* DriverMemory::allocate(size_t bytes) {
  uint32_t flags = 0;
  return allocate_with_flags(bytes, flags);
}

void* DriverMemory::allocate_with_flags(size_t bytes, uint32_t& flags) {
  void* address = nullptr;
  last_refusal.clear();
  try {
    driver_.check(driver_.api().allocate(device_, kind_, bytes, &address, &flags), "allocate");
  } catch (const OutOfMemory& error) {
    last_refusal = error.what();
    return nullptr;
  }
  return address;
}

std::string DriverMemory::refusal() {
  return last_refusal;
}

void DriverMemory::deallocate(void* address, size_t bytes) {
  driver_.check(driver_.api().deallocate(device_, kind_, bytes, address), "deallocate");
}

std::shared_ptr<Fence> DriverMemory::fence(StreamId stream) {
  const auto& target = *static_cast<const Stream*>(stream);
  if (target.idle()) {
    return nullptr;
  }
  auto event = std::make_shared<Event>(target.driver(), target.device());
  event->record(target);
  return event;
}

}  // namespace pinion
