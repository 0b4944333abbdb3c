// A driver's device or pinned memory, as a Pool's MemorySource. A StreamId is a `const Stream*`.
#pragma once

#include <pinion/memory_source.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "backend/runtime/driver.h"

namespace pinion {

class DriverMemory : public MemorySource {
 public:
  DriverMemory(const Driver& driver, int32_t device, PinionMemoryKind kind)
      : driver_(driver), device_(device), kind_(kind) {}

  void* allocate(size_t bytes) override;
  std::string refusal() override;
  void deallocate(void* address, size_t bytes) override;
  std::shared_ptr<Fence> fence(StreamId stream) override;

 protected:
  [[nodiscard]] const Driver& driver() const { return driver_; }
  void* allocate_with_flags(size_t bytes, uint32_t& flags);

 private:
  const Driver& driver_;
  int32_t device_;
  PinionMemoryKind kind_;
};

}  // namespace pinion
