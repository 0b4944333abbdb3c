#pragma once

namespace pinion {

// Lets PyTorch's `cuda` device use Pinion's CUDA-pinned memory as safely as its own, and once the
// device is registered, serves `pin_memory=True` from its pool. Idempotent.
void install_cuda_host_proxy();

}  // namespace pinion
