#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace pinion {

// The fallback: the boxed kernel for every operator that has no device kernel, in any layout.
void run_elsewhere(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack);

// Calls the sparse or nested CPU kernel with the device tensors themselves, without aliases. This
// suits kernels that touch data only through other operators.
void run_device_neutral(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack);

}  // namespace pinion
