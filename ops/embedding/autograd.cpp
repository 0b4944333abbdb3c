#include "ops/embedding/autograd.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <torch/csrc/autograd/custom_function.h>

#include "backend/torch/compat_autograd.h"
#include "ops/aten/rows.h"
#include "ops/embedding/gradients.h"
#include "ops/embedding/table.h"
#include "ops/embedding/vectors.h"

namespace pinion::embedding {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// These two use only PyTorch's operators, and so can be traced and differentiated.

// The gradient of each position's row, from that of the bags.
at::Tensor spread_gradient(const at::Tensor& gradient, const at::Tensor& rows, const Bags& bags) {
  if (!bags.offsets.defined()) {
    return gradient;
  }
  const at::Tensor bag = bag_of_each(rows, bags.offsets);
  at::Tensor spread = gradient.index_select(0, bag);
  if (bags.mean) {
    const at::Tensor sizes =
        rows.new_zeros_symint({gradient.sym_size(0)}).index_add(0, bag, rows.ge(0).to(at::kLong));
    return spread.div(sizes.clamp_min(1).index_select(0, bag).unsqueeze(1));
  }
  return bags.weights.defined() ? spread.mul(bags.weights.unsqueeze(1)).to(gradient.scalar_type())
                                : spread;
}

at::Tensor scatter_gradient(const at::Tensor& gradient, const at::Tensor& rows,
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

// It is not saved with save_for_backward(), as checkpointing would repeat the lookup for it.
struct SavedLookup {
  Gathered gathered;  // without `out`
  Bags bags;
  at::Tensor handle;
  std::vector<c10::SymInt> shape;
  at::Device device = at::kCPU;
  bool sparse = false;
};

// NOLINTNEXTLINE(misc-multiple-inheritance): the second base only counts references.
struct Capsule : SavedLookup, torch::CustomClassHolder {};

at::Tensor traced_gradient(const SavedLookup& lookup, const at::Tensor& gradient) {
  static const auto follow = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow("pinion::embedding_follow", "")
                                 .typed<at::Tensor(const at::Tensor&, const at::Tensor&,
                                                   const at::Tensor&, const at::Tensor&, bool)>();
  const at::Tensor& rows = lookup.gathered.rows;
  return scatter_gradient(
      spread_gradient(gradient, rows, lookup.bags),
      follow.call(lookup.handle, rows, lookup.gathered.moment, gradient, lookup.sparse),
      lookup.shape, false);
}

at::Tensor gradient_of(const SavedLookup& lookup, at::Tensor gradient) {
  const auto& [gathered, bags, handle, old_shape, device, sparse] = lookup;
  if (handle.defined() && gathered.rows.defined() && compat::is_wrapper(gathered.rows)) {
    return traced_gradient(lookup, gradient);
  }
  const std::shared_ptr<Table> table = handle.defined() ? Table::of(handle) : nullptr;
  const bool is_alias = !gathered.rows.defined();
  const at::Tensor old_rows =
      is_alias ? at::arange(old_shape[0], at::kLong) : gathered.rows.reshape(-1);
  at::Tensor rows = old_rows;
  std::vector<c10::SymInt> shape = old_shape;
  if (table != nullptr) {
    std::tie(rows, shape[0]) = table->follow_rows(old_rows, moment_in(gathered.moment));
  }
  if (is_alias && rows.is_same(old_rows) && shape == old_shape) {
    return gradient;
  }
  gradient = gradient.to_dense().to(device);  // pinned values may have been read by a GPU
  const bool is_differentiated = at::GradMode::is_enabled() && gradient.requires_grad();
  // The kernels make a GPU wait, which a HashTensor's dense gradient need not.
  if (is_differentiated || compat::is_wrapper(gradient) ||
      (!sparse && !gathered.moment.defined()) || (bags.mean && !gathered.divisors.defined())) {
    return scatter_gradient(spread_gradient(gradient, old_rows.to(device), bags), rows.to(device),
                            shape, sparse);
  }
  const at::IntArrayRef size = C10_AS_INTARRAYREF_SLOW(shape);
  const at::Tensor matrix =
      gradient.reshape({bags.count(rows.numel()), c10::multiply_integers(size.slice(1))});
  const RowGradient sum = sum_gradients(matrix, rows, size[0], bags, gathered.divisors);
  return sparse ? as_sparse(sum, size) : as_dense(sum, size[0]);
}

class LookupRows : public torch::autograd::Function<LookupRows> {
 public:
  // Only the values are differentiable, so the other tensors stay inside `gather`.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*values*/,
                            const std::function<at::Tensor(c10::IValue&)>& gather) {
    return gather(context->saved_data["lookup"]);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    TORCH_CHECK(!context->saved_data.empty(),
                "Trying to backward through a lookup a second time, "
                "but its rows have been freed. Give the first backward() retain_graph=True");
    const auto saved = context->saved_data["lookup"].toCapsule();
    const auto& lookup = static_cast<const Capsule&>(*saved);
    if (!compat::backward_keeps_graph() && lookup.gathered.rows.defined()) {
      context->saved_data.clear();
    }
    return {gradient_of(lookup, gradients[0]), at::Tensor()};
  }
};

}  // namespace

at::Tensor tensor_of(const Moment& moment) {
  return tensor_of(std::array{moment.admissions, moment.moves, moment.rows});
}

Moment moment_in(const at::Tensor& tensor) {
  const at::Tensor on_host = tensor.cpu();
  const std::span numbers = span_of(on_host);
  return {numbers[0], numbers[1], numbers[2]};
}

bool needs_gradient(const at::Tensor& tensor) {
  return (at::GradMode::is_enabled() && tensor.requires_grad()) || compat::has_tangent(tensor);
}

Gathered with_gradient(const at::Tensor& values, const Bags& bags, bool sparse,
                       const at::Tensor& handle, const std::function<Gathered()>& gather) {
  const auto run = [&] {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return gather();
  };
  if (!needs_gradient(values)) {
    return run();
  }
  const auto lookup = c10::make_intrusive<Capsule>();
  lookup->bags = bags;
  lookup->handle = handle;
  lookup->shape = values.sym_sizes().vec();
  lookup->device = values.device();
  lookup->sparse = sparse;
  const at::Tensor out = LookupRows::apply(values, std::function([&](c10::IValue& saved) {
                                             lookup->gathered = run();
                                             saved = c10::IValue::make_capsule(lookup);
                                             return std::exchange(lookup->gathered.out, {});
                                           }));
  Gathered result = lookup->gathered;
  result.out = out;
  return result;
}

at::Tensor pool_with_gradient(const at::Tensor& weight, const at::Tensor& rows, const Bags& bags,
                              bool sparse, const at::Tensor& handle, const Moment& now) {
  const auto pooled = [&](const Bags& own) {
    return with_gradient(weight, own, sparse, handle,
                         [&] {
                           const auto [out, divisors] = pool(weight, rows, own);
                           return Gathered{out, rows, divisors, tensor_of(now)};
                         })
        .out;
  };
  const bool learns_weights = bags.weights.defined() && bags.weights.requires_grad();
  return learns_weights ? weighted_sums(pooled({}), rows.to(weight.device()), bags) : pooled(bags);
}

at::Tensor alias_with_gradient(const at::Tensor& weight, const at::Tensor& handle,
                               const Moment& now) {
  at::Tensor alias = weight.detach();
  return with_gradient(weight, {}, false, handle,
                       [&] { return Gathered{.out = alias, .moment = tensor_of(now)}; })
      .out;
}

at::Tensor weighted_sums(const at::Tensor& found, const at::Tensor& rows, const Bags& bags) {
  const at::Tensor weighted = found.mul(bags.weights.unsqueeze(1));
  return weighted.new_zeros_symint({bags.offsets.sym_size(0) - 1, found.sym_size(1)})
      .index_add(0, bag_of_each(rows, bags.offsets), weighted)
      .to(found.scalar_type());
}

}  // namespace pinion::embedding
