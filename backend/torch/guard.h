// Each thread's current device and streams, and the guard that shows them to PyTorch.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include "backend/runtime/internal_api.h"
#include "backend/runtime/stream.h"

namespace pinion {

// Fills in the current device for a missing index. Throws if there is no such device.
PINION_INTERNAL c10::Device resolve_device(c10::DeviceIndex index = -1);

// It throws if the check of hidden waits refuses the operator that is running.
const Stream& current_stream(c10::Device device);

const Stream& to_stream(const c10::Stream& stream);

// A device's synchronize() then also calls this, for work that is on none of the streams.
void on_device_synchronize(void (*wait)(c10::Device));

void install_guard();

}  // namespace pinion
