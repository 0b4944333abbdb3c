// A table's deferred gradients.
#include "backend/torch/compat_autograd.h"
#include "ops/embedding/table.h"
#include "ops/embedding/vectors.h"

namespace pinion::embedding {

bool Table::defers() const {
  const at::Tensor own = deferred_.has_optimizer() ? weight_.lock() : at::Tensor();
  return own.defined() && own.requires_grad() && compat::accumulates_unobserved(own);
}

void Table::with_deferred(const std::function<void(RowGradient sum, bool sparse)>& use) {
  const auto held = read_guard(true);
  const PlainTensors plain;
  const std::vector<DeferredGradient> taken = deferred_.take();
  if (taken.empty()) {
    return;
  }
  try {
    use(sum_gradients(merged({followed(taken)}))[0],
        std::ranges::all_of(taken, &DeferredGradient::sparse));
  } catch (...) {
    deferred_.add(taken);
    throw;
  }
}

std::vector<LookupGradient> Table::followed(std::span<const DeferredGradient> gradients) const {
  const at::Tensor own = weight();
  std::vector<LookupGradient> lookups;
  for (const DeferredGradient& gradient : gradients) {
    at::Tensor& values = lookups.emplace_back(gradient.followed(ids_.history())).of_result;
    if (values.device() != own.device() || values.dtype() != own.dtype()) {
      values = values.to(own.options());
    }
  }
  return lookups;
}

void Table::limit_deferred() {
  // Each keeps all of a result's gradient, so a long accumulation is summed now and then.
  constexpr size_t kMostDeferred = 16;
  if (deferred_.size() >= kMostDeferred) {
    with_deferred([&](const RowGradient& sum, bool sparse) {
      deferred_.add({{{sum.values, tensor_of(span_of(sum.rows)), ids_.rows()},
                      ids_.history().now(),
                      sparse}});
    });
  }
}

void Table::settle_gradient(bool is_sparse) {
  if (deferred_.size() == 0) {
    return;
  }
  with_deferred([&](const RowGradient& sum, bool sparse) {
    const at::Tensor own = weight();
    const at::Tensor added =
        is_sparse || sparse ? as_sparse(sum, own.sizes()) : as_dense(sum, own.size(0));
    at::Tensor& gradient = own.mutable_grad();
    // Only a dense tensor takes a sparse one.
    gradient = !gradient.defined()                          ? added
               : gradient.is_sparse() && !added.is_sparse() ? added.add(gradient)
                                                            : gradient.add(added);
  });
}

}  // namespace pinion::embedding
