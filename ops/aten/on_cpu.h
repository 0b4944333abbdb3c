// Lends device tensors to code that knows only the CPU, such as NumPy or Inductor's kernels. The
// CPU must be able to address them.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "backend/runtime/internal_api.h"

namespace pinion {

// A CPU tensor on the same memory, once the current stream has finished.
PINION_INTERNAL at::Tensor cpu_alias(const at::Tensor& tensor);

using CpuFunction = std::function<std::vector<at::Tensor>(std::vector<at::Tensor>)>;

// Calls the function with CPU aliases, and returns its results on `device`. The function's
// allocations come from that device's pool, so its results are not copied. For the checks,
// `written` has the positions of the tensors that it changes, and `waits` says whether it would
// wait on CUDA.
PINION_INTERNAL std::vector<at::Tensor> call_on_cpu(c10::Device device,
                                                    std::span<const at::Tensor> tensors,
                                                    const std::vector<int64_t>& written, bool waits,
                                                    const CpuFunction& function);

// To the checks, the function is one kernel on the current stream, which uses only the tensors.
PINION_INTERNAL void run_as_kernel(const std::string& name, const std::vector<at::Tensor>& tensors,
                                   bool writes, const std::function<void()>& function);

}  // namespace pinion
