// The state that all of the `sim` driver's functions share, and the way each call begins.
#pragma once

#include <pinion/driver.h>
#include <pinion/sim_extension.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>

#include "backend/drivers/common/stream_functions.h"
#include "backend/drivers/sim/address_space.h"

namespace pinion::drivers {

struct Machine {
  // Written by open() alone.
  int32_t devices = 0;
  size_t capacity = 0;
  bool optional_functions = true;
  bool hash_extension = true;
  bool embedding_extension = true;

  AddressSpace memory;
  std::atomic<uint64_t> bytes_to_device = 0;
  std::atomic<uint64_t> bytes_to_host = 0;
  std::atomic<uint64_t> launches = 0;
  std::atomic<uint64_t> waits = 0;
};

// Never destroyed: streams may still be working at exit.
Machine& machine();

// Counts the call, checks the device, and throws if the call is to fail.
void enter(int32_t device);

using Call = Calls<enter>;

// Translates a range of device addresses to the host memory behind it. Null stays null.
inline Bytes resolve(int32_t device, const void* address, size_t bytes) {
  return address != nullptr ? machine().memory.resolve(device, address, bytes) : nullptr;
}

inline size_t extent_of_rows(uint64_t count, uint64_t stride, uint64_t row_bytes) {
  return count == 0 ? 0 : ((count - 1) * stride) + row_bytes;
}

// Queues the work, or does it now if there is no stream.
void submit(PinionStream* stream, std::function<void()> work);

const PinionSimExtension& control_extension();

}  // namespace pinion::drivers
