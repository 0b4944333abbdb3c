// Each thread's current device and streams, and the guard that shows them to PyTorch.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include "backend/runtime/internal_api.h"
#include "backend/runtime/stream.h"

namespace pinion {

// Fills in the current device for a missing index. Throws if there is no such device.
PINION_INTERNAL c10::Device resolve_device(c10::DeviceIndex index = -1);

const Stream& current_stream(c10::Device device);

const Stream& to_stream(const c10::Stream& stream);

void install_guard();

}  // namespace pinion
