// Moves many small tensors between the host and a device for the price of one.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace pinion {

// Both replace tensors by contiguous copies, and leave alone those that are undefined or are there
// already. The copies may share a storage, and have no gradient.

// Makes one copy, and does not wait for it.
void upload_together(const std::vector<at::Tensor*>& tensors, at::Device device);

// Waits once for each device, and makes one copy for tensors that lie side by side.
void download_together(const std::vector<at::Tensor*>& tensors);

}  // namespace pinion
