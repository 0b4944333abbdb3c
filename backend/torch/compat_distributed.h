// The part of compat.h that concerns torch.distributed.
#pragma once

#include <torch/version.h>

namespace pinion::compat {

// Whether the backend "nccl" is PyTorch's second implementation, which words some errors anew.
inline constexpr bool kIsNccl2 = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16;

}  // namespace pinion::compat
