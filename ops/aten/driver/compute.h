// Runs a driver's kernel on a call whose results are allocated, converting what it cannot take.
#pragma once

#include "ops/aten/driver/overload_group.h"

namespace pinion {

// Whether a PinionTensor can stand for it.
bool is_describable(const at::Tensor& tensor);

// Whether a kernel that wrote to `result` might change an input that it has yet to read.
bool conflicts(const OverloadGroup& group, Values inputs, const at::Tensor& result);

// Returns false, with nothing changed, if the kernel cannot take the call or declines it.
bool run_kernel(const OverloadGroup& group, Form form, c10::Device device, Values inputs,
                const Results& results);

}  // namespace pinion
