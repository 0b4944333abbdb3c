// The device pools' blocks, and a history of their changes, for PyTorch's memory snapshots.
#pragma once

#include <c10/core/Device.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include "backend/runtime/internal_api.h"

namespace pinion::memory_history {

// An event, a segment or a block.
struct Entry {
  std::string kind;  // PyTorch's word for the action, the segment's type or the block's state
  uintptr_t address = 0;
  size_t size = 0;
  size_t requested = 0;
  uintptr_t stream = 0;  // 0 for the default one
  int64_t time_us = 0;
  std::string stack{};  // as in races::Place
};

// Each device keeps its last `most_events`, and with `stacks` where each was. Turning the history
// off forgets it.
PINION_INTERNAL void configure(bool is_on, bool stacks, size_t most_events, bool clear);

PINION_INTERNAL std::vector<Entry> events(c10::DeviceIndex device);
// Each segment, followed by its blocks.
PINION_INTERNAL std::vector<Entry> layout(c10::DeviceIndex device);

extern std::atomic<bool> recording;

// Call these only while recording: after an allocation, where null means that it has failed, and
// before a free.
void allocated(c10::DeviceIndex device, const void* address, size_t bytes);
void freeing(c10::DeviceIndex device, const void* address);

}  // namespace pinion::memory_history
