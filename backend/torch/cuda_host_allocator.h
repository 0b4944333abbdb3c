#pragma once

namespace pinion {

// Lets PyTorch's `cuda` device use Pinion's CUDA-pinned memory as safely as its own, and gives the
// registered device's pool to factories. Does nothing the second time.
void install_cuda_host_proxy();

}  // namespace pinion
