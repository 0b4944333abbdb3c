// Gradients of a gather go to the rows that its keys found.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <functional>

#include "backend/torch/compat.h"
#include "ops/hash/ops.h"

namespace pinion::hash {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Result = std::tuple<at::Tensor, at::Tensor>;

// Only the values are differentiable, so the other arguments stay inside `run`.
class Gather : public torch::autograd::Function<Gather> {
 public:
  static variable_list forward(AutogradContext* context, const at::Tensor& values,
                               const std::function<Result()>& run, bool sparse) {
    auto [out, rows] = run();
    context->mark_non_differentiable({rows});
    context->save_for_backward({rows});
    context->saved_data["shape"] = values.sym_sizes();
    context->saved_data["device"] = values.device();
    context->saved_data["sparse"] = sparse;
    return {out, rows};
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const at::Device device = context->saved_data["device"].toDevice();  // CPU for pinned values
    const at::Tensor rows = context->get_saved_variables()[0].reshape(-1).to(device);
    return {gradient_of_rows(rows, gradients[0].to(device),
                             context->saved_data["shape"].toSymIntVector(),
                             context->saved_data["sparse"].toBool()),
            at::Tensor(), at::Tensor()};
  }
};

bool needs_gradient(const at::Tensor& tensor) {
  return (at::GradMode::is_enabled() && tensor.requires_grad()) || compat::has_tangent(tensor);
}

Result gather_with_gradient(at::TensorList table, const at::Tensor& query,
                            const ops::Optional& text, const ops::Optional& valid,
                            const at::Tensor& values, const std::optional<at::Scalar>& fill,
                            bool sparse_grad) {
  const auto run = [&] {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return ops::hash_gather(table, query, text, valid, values, fill, sparse_grad);
  };
  if (!needs_gradient(values)) {
    return run();
  }
  const variable_list results = Gather::apply(values, std::function<Result()>(run), sparse_grad);
  return {results[0], results[1]};
}

void gather_into_without_gradient(at::TensorList table, const at::Tensor& query,
                                  const ops::Optional& text, const ops::Optional& valid,
                                  const at::Tensor& values, const std::optional<at::Scalar>& fill,
                                  const at::Tensor& out) {
  TORCH_CHECK(!needs_gradient(values) && !needs_gradient(out),
              "gather: `out=` does not support gradients, but the values or `out` require them. "
              "Leave `out` out, or use torch.no_grad()");
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  ops::hash_gather_into(table, query, text, valid, values, fill, out);
}

TORCH_LIBRARY_IMPL(pinion, Autograd, library) {
  library.impl("hash_gather", TORCH_FN(gather_with_gradient));
  library.impl("hash_gather_into", TORCH_FN(gather_into_without_gradient));
}

}  // namespace

at::Tensor gradient_of_rows(const at::Tensor& rows, const at::Tensor& gradient,
                            std::vector<c10::SymInt> shape, bool sparse) {
  const c10::SymInt row_count = std::exchange(shape[0], rows.sym_numel());
  const at::Tensor each = gradient.reshape_symint(shape);
  if (sparse) {
    const at::Tensor hits = rows.ge(0).nonzero().view(-1);
    shape[0] = row_count;
    return compat::sparse_rows(rows.index_select(0, hits), each.index_select(0, hits), shape)
        .coalesce();
  }
  // Misses add into an extra first row, which is dropped.
  shape[0] = row_count + 1;
  return each.new_zeros_symint(shape)
      .index_add_(0, rows.add(1), each)
      .narrow_symint(0, 1, row_count);
}

}  // namespace pinion::hash
