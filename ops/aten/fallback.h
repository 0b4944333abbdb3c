#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace pinion {

// The boxed kernel that serves every operator without one of its own, for any layout.
void run_elsewhere(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack);

// Gives the device's own tensors to the kernel of a sparse or nested CPU tensor. That suits those
// which touch data only through other operators.
void run_device_neutral(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack);

}  // namespace pinion
