// What torch.profiler sees of the device besides its operators.
#pragma once

#include <c10/core/Device.h>

#include <cstddef>
#include <cstdint>

namespace pinion {

// Call after the pool has changed. `bytes` is negative for a free.
void report_memory(c10::Device device, void* address, int64_t bytes);

// Lets a profile name the device among its activities.
void install_profiler_clock();

// Adds the driver's work to the profiles that name the device.
void install_kernel_trace();

}  // namespace pinion
