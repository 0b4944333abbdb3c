// The part of compat.h that needs autograd's headers, which are slow to compile.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <functional>
#include <string>
#include <utility>

namespace pinion::compat {

// A leaf's AccumulateGrad node caches the leaf's shape, and rejects gradients of any other shape.
inline void refresh_leaf_shape(const at::Tensor& leaf) {
  if (const auto node = torch::autograd::impl::try_get_grad_accumulator(leaf)) {
    node->clear_input_metadata();
    node->add_input_metadata(leaf);
  }
}

// A number for the backward pass that this thread works for, or -1.
inline int backward_pass() {
  return torch::autograd::get_current_graph_task_id();
}

// The name of the node that this thread is running, or nothing.
inline std::string backward_node() {
  const auto node = torch::autograd::get_current_node();
  return node ? node->name() : std::string();
}

inline bool in_backward() {
  return backward_pass() != -1;
}

// The rest is for code that runs in a backward pass.

// Whether this pass will add the leaf's gradient to its `grad`, with no hook to see that.
// torch.autograd.grad() does not, and DistributedDataParallel has a hook.
inline bool accumulates_unobserved(const at::Tensor& leaf) {
  const auto node = torch::autograd::impl::try_get_grad_accumulator(leaf);
  if (!node || !node->pre_hooks().empty() || !node->post_hooks().empty() ||
      !node->tensor_pre_hooks().empty() || node->tensor_post_acc_grad_hooks() != nullptr) {
    return false;
  }
  const auto* chosen = torch::autograd::get_current_graph_task_exec_info();
  if (chosen == nullptr || chosen->empty()) {
    return true;
  }
  const auto found = chosen->find(node.get());
  return found != chosen->end() && found->second.needed_;
}

inline bool backward_keeps_graph() {
  return torch::autograd::get_current_graph_task_keep_graph();
}

// If the pass fails, the action is destroyed without being run.
inline void after_backward(std::function<void()> action) {
  torch::autograd::Engine::get_default_engine().queue_callback(std::move(action));
}

// The gradient of a step function, such as sgn(), is a tensor of zeros that has no memory.
inline at::Tensor with_memory(const at::Tensor& gradient) {
  return gradient._is_zerotensor() ? gradient.clone() : gradient;
}

}  // namespace pinion::compat
