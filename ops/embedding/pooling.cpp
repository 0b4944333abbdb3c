#include "ops/embedding/pooling.h"

#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <ranges>

#include "backend/torch/compat_autograd.h"
#include "ops/aten/rows.h"
#include "ops/embedding/bags.h"
#include "ops/embedding/core.h"
#include "ops/embedding/gradients.h"
#include "ops/hash/ops.h"

namespace pinion::embedding {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Only the weight is differentiable.
struct PoolArguments {
  const at::Tensor& rows;
  const Bags& bags;
  bool sparse;
  int64_t core_id;
};

// Nothing is saved with save_for_backward(): its hooks would hide the rows from a RowChange.
class Pool : public torch::autograd::Function<Pool> {
 public:
  static at::Tensor forward(AutogradContext* context, const at::Tensor& weight,
                            const PoolArguments& arguments) {
    const auto& [rows, bags, sparse, core_id] = arguments;
    const auto [out, divisors] = pool(weight, rows, bags);
    auto& saved = context->saved_data;
    for (const auto& [name, tensor] : {std::pair("rows", rows),
                                       {"offsets", bags.offsets},
                                       {"weights", bags.weights},
                                       {"divisors", divisors},
                                       {"weight", weight}}) {
      if (tensor.defined()) {
        saved[name] = tensor;
      }
    }
    saved["sparse"] = sparse;
    saved["core"] = core_id;
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    auto& saved = context->saved_data;
    TORCH_CHECK(saved.count("rows") > 0,
                "Trying to backward through an embedding a second time, "
                "but its rows have been freed. Give the first backward() retain_graph=True");
    if (const auto core = Core::with_id(saved["core"].toInt()); core && compat::in_backward()) {
      compat::after_backward([guard = core->read_guard()] { guard->release(); });
    }
    const auto tensor = [&](const char* name) {
      return saved.count(name) > 0 ? saved[name].toTensor() : at::Tensor();
    };
    const at::Tensor rows = tensor("rows");
    const at::Tensor divisors = tensor("divisors");
    const Bags bags{
        .offsets = tensor("offsets"), .weights = tensor("weights"), .mean = divisors.defined()};
    const int64_t row_count = tensor("weight").size(0);
    const bool sparse = saved["sparse"].toBool();
    if (!compat::backward_keeps_graph()) {
      saved.clear();
    }
    const at::Tensor& gradient = gradients[0];
    if ((at::GradMode::is_enabled() && gradient.requires_grad()) || compat::is_wrapper(gradient)) {
      const at::Tensor own_rows = rows.to(gradient.device());
      return {hash::gradient_of_rows(own_rows, spread_gradient(gradient, own_rows, bags),
                                     {row_count, gradient.size(1)}, sparse),
              at::Tensor()};
    }
    const RowGradient sum = sum_gradients(gradient, rows, row_count, bags, divisors);
    return {sparse ? as_sparse(sum, row_count) : as_dense(sum, row_count), at::Tensor()};
  }
};

bool same_keys(const Keys& keys, const Keys& other) {
  return keys.items.dtype() == other.items.dtype() &&
         as_bits(keys.items).equal(as_bits(other.items)) &&
         keys.text.has_value() == other.text.has_value() &&
         (!keys.text || keys.text->equal(*other.text));
}

}  // namespace

void PendingRows::add(const at::Tensor& rows, std::optional<Keys> ids) {
  std::vector<Pass> ended;  // freed after unlocking
  const std::scoped_lock lock(fork_safe_mutex());
  if (passes_.size() == passes_.capacity()) {
    ended.swap(passes_);
    std::ranges::copy_if(ended, std::back_inserter(passes_),
                         [](const Pass& pass) { return !pass.rows.expired(); });
    passes_.reserve((2 * passes_.size()) + 1);
  }
  passes_.push_back({.rows = compat::WeakTensor(rows), .ids = std::move(ids)});
}

std::vector<PendingRows::Pass> PendingRows::passes() const {
  const std::scoped_lock lock(fork_safe_mutex());
  return passes_;
}

std::vector<at::Tensor> PendingRows::rows() const {
  std::vector<at::Tensor> result;
  for (const Pass& pass : passes()) {
    if (at::Tensor rows = pass.rows.lock(); rows.defined()) {
      result.push_back(std::move(rows));
    }
  }
  return result;
}

at::Tensor PendingRows::rows_of(const Keys& ids) const {
  const std::vector<Pass> all = passes();
  for (const Pass& pass : std::views::reverse(all)) {
    if (const at::Tensor rows = pass.rows.lock();
        rows.defined() && pass.ids && same_keys(*pass.ids, ids)) {
      return rows.clone();
    }
  }
  return {};
}

at::Tensor pool_with_gradient(const at::Tensor& weight, const at::Tensor& rows, const Bags& bags,
                              bool sparse, int64_t core_id) {
  const auto pooled = [&](const Bags& own) {
    return at::GradMode::is_enabled() && weight.requires_grad()
               ? Pool::apply(weight, PoolArguments{rows, own, sparse, core_id})
               : pool(weight.detach(), rows, own).out;
  };
  const bool learns_weights = bags.weights.defined() && bags.weights.requires_grad();
  return learns_weights ? weighted_sums(pooled({}), rows.to(weight.device()), bags) : pooled(bags);
}

at::Tensor weighted_sums(const at::Tensor& found, const at::Tensor& rows, const Bags& bags) {
  const at::Tensor weighted = found.mul(bags.weights.unsqueeze(1));
  return weighted.new_zeros_symint({bags.offsets.sym_size(0) - 1, found.sym_size(1)})
      .index_add(0, bag_of_each(rows, bags.offsets), weighted)
      .to(found.scalar_type());
}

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

}  // namespace pinion::embedding
