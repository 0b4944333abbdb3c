#pragma once

#include <pinion/driver.h>

namespace pinion {

// PyTorch's intra-op threads, as set by torch.set_num_threads().
const PinionThreads& torch_threads();

}  // namespace pinion
