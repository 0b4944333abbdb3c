// How the C++ modules and optimizers find each other by their weights, as Python's do by hooks.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "backend/runtime/table_locks.h"
#include "backend/torch/compat.h"

namespace pinion::embedding {

// Keeps neither the weights nor the objects alive.
template <class T>
class Links {
 public:
  static void add(const at::Tensor& weight, const std::shared_ptr<T>& object) {
    const std::scoped_lock lock(fork_safe_mutex());
    std::erase_if(*links, [](const Link& link) { return link.object.expired(); });
    links->push_back({.weight = compat::WeakTensor(weight), .object = object});
  }

  static std::vector<std::shared_ptr<T>> of(const at::Tensor& weight) {
    std::vector<std::shared_ptr<T>> found;
    const std::scoped_lock lock(fork_safe_mutex());
    for (const Link& link : *links) {
      if (std::shared_ptr<T> object = link.weight.is(weight) ? link.object.lock() : nullptr) {
        found.push_back(std::move(object));
      }
    }
    return found;
  }

 private:
  struct Link {
    compat::WeakTensor weight;
    std::weak_ptr<T> object;
  };

  static inline auto* const links = new std::vector<Link>;  // fork_safe_mutex() guards it
};

// One optimizer's, for one parameter.
struct RowState {
  std::vector<at::Tensor> tensors;
  double fill = 0;
  at::Tensor steps;
  bool loaded = false;  // from a checkpoint, and not yet used
};

}  // namespace pinion::embedding
