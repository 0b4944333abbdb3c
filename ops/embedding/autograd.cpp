#include "ops/embedding/autograd.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/real.h>
#include <torch/csrc/autograd/custom_function.h>

#include <map>
#include <ranges>

#include "backend/torch/compat_autograd.h"
#include "backend/torch/sync_check.h"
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
  return bags.weights.defined()
             ? spread.mul(bags.weights.to(spread.device()).unsqueeze(1)).to(gradient.scalar_type())
             : spread;
}

at::Tensor scatter_gradient(const at::Tensor& gradient, const at::Tensor& rows,
                            c10::SymDimVector shape, bool sparse) {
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
  Source source;  // without `values`
  c10::SymDimVector shape;
  at::Device device;
  at::ScalarType dtype;
};

struct Capsule : torch::CustomClassHolder {
  std::vector<SavedLookup> lookups;
};

Moment moment_of(const Source& source) {
  return source.moment ? *source.moment : moment_in(source.traced_moment);
}

// The lookup's part of the result's gradient.
at::Tensor columns_of(const SavedLookup& lookup, const at::Tensor& gradient) {
  if (!lookup.source.column) {
    return gradient;
  }
  const int64_t first = *lookup.source.column;
  const int64_t width = lookup.shape[1].expect_int();
  const Source& source = lookup.source;
  const int64_t rows = source.is_block ? source.bags.count(source.rows.numel()) : gradient.size(0);
  if (!compat::is_plain(gradient) || gradient.requires_grad() || gradient.is_conj() ||
      gradient.is_neg() || gradient.scalar_type() != lookup.dtype) {
    const at::Tensor part = source.is_block
                                ? gradient.narrow(1, first, rows * width).reshape({rows, width})
                                : gradient.narrow(1, first, width);
    return (part.is_complex() && !c10::isComplexType(lookup.dtype) ? at::real(part) : part)
        .to(lookup.dtype);
  }
  const int64_t step = gradient.stride(1);
  return compat::view_of(gradient, lookup.dtype, {rows, width},
                         {source.is_block ? width * step : gradient.stride(0), step},
                         gradient.storage_offset() + (first * step));
}

at::Tensor traced_gradient(const SavedLookup& lookup, const at::Tensor& gradient) {
  static const auto follow = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow("pinion::embedding_follow", "")
                                 .typed<at::Tensor(const at::Tensor&, const at::Tensor&,
                                                   const at::Tensor&, const at::Tensor&, bool)>();
  const Source& source = lookup.source;
  return scatter_gradient(
      spread_gradient(gradient, source.rows, source.bags),
      follow.call(source.handle, source.rows, source.traced_moment, gradient, source.sparse),
      lookup.shape, false);
}

// One backward pass through one node.
class Backward {
 public:
  Backward(c10::intrusive_ptr<torch::CustomClassHolder> saved, const at::Tensor& gradient)
      : saved_(std::move(saved)),
        lookups_(static_cast<const Capsule&>(*saved_).lookups),
        is_plain_(compat::is_plain(gradient) && !at::GradMode::is_enabled()),
        gradient_(is_plain_ && lookups_[0].source.column ? with_contiguous_rows(gradient)
                                                         : gradient) {}

  // The gradient of each lookup's values, and then an undefined one.
  variable_list run(const AutogradContext& context) {
    variable_list results(lookups_.size() + 1);
    for (size_t i = 0; i < lookups_.size(); ++i) {
      const Source& source = lookups_[i].source;
      if (source.handle.defined() && compat::is_wrapper(source.rows)) {
        results[i] = traced_gradient(lookups_[i], gradient_);
        continue;
      }
      std::shared_ptr<Table> table =
          source.handle.defined() ? Table::of(source.handle) : source.table.lock();
      if (table != nullptr) {  // autograd reads the weight's shape even if it gets no gradient
        guards_.push_back(table->read_guard());
      }
      if (lookups_.size() > 1 && !context.needs_input_grad(i)) {
        continue;
      }
      if (source.may_defer && table != nullptr) {
        if (is_plain_ && table->defers()) {
          deferred_.emplace_back(std::move(table), &lookups_[i]);
          continue;
        }
        table->settle_gradient(false);  // a hook must see what earlier passes have left too
      }
      results[i] = gradient_of(i, table.get());
    }
    if (!summed_.empty()) {
      auto next = targets_.begin();
      for (const RowGradient& sum : sum_gradients(merged(std::move(summed_)))) {
        const at::IntArrayRef size = C10_AS_INTARRAYREF_SLOW(next->shape);
        results[next->input] =
            lookups_[next->input].source.sparse ? as_sparse(sum, size) : as_dense(sum, size[0]);
        ++next;
      }
    }
    if (!deferred_.empty()) {
      kept_.emplace(gradient_, lookups_[0].source.is_block);
    }
    gradient_.reset();
    return results;
  }

  // At the end of the pass. Until then, no row of its tables changes.
  void finish() {
    const auto guards = std::move(guards_);
    const at::Tensor gradient = kept_ ? kept_->secure() : at::Tensor();
    for (const auto& [table, lookup] : deferred_) {
      table->limit_deferred();
    }
    for (const auto& [table, lookup] : deferred_) {
      const Source& source = lookup->source;
      const Moment since = moment_of(source);
      table->deferred().add({{{columns_of(*lookup, gradient), source.rows, since.rows, source.bags},
                              since,
                              source.sparse}});
    }
  }

  [[nodiscard]] bool has_tables() const { return !guards_.empty(); }

 private:
  // The input that gets a sum, which may be of several lookups of one weight.
  struct Target {
    size_t input;
    c10::SymDimVector shape;
  };

  // Undefined if the kernels are to make it, of what this adds to `summed_`.
  at::Tensor gradient_of(size_t input, Table* table) {
    const SavedLookup& lookup = lookups_[input];
    const Source& source = lookup.source;
    at::Tensor gradient = columns_of(lookup, gradient_);
    c10::SymDimVector shape = lookup.shape;
    const bool is_alias = !source.rows.defined();
    const at::Tensor old_rows = is_alias                 ? at::arange(shape[0], at::kLong)
                                : source.rows.dim() == 1 ? source.rows
                                                         : source.rows.reshape(-1);
    at::Tensor rows = old_rows;
    if (table != nullptr) {
      std::tie(rows, shape[0]) = table->follow_rows(old_rows, moment_of(source));
    }
    if (is_alias && rows.is_same(old_rows) && shape == lookup.shape) {
      return gradient;
    }
    const at::Device device = lookup.device;
    if (gradient.layout() != at::kStrided || gradient.device() != device) {
      gradient = gradient.to_dense().to(device);  // pinned values may have been read by a GPU
    }
    const bool is_differentiated = at::GradMode::is_enabled() && gradient.requires_grad();
    // The kernels make a GPU wait, which a HashTensor's dense gradient need not.
    if (is_differentiated || compat::is_wrapper(gradient) ||
        (!source.sparse && !source.moment && !source.handle.defined())) {
      return scatter_gradient(spread_gradient(gradient, old_rows.to(device), source.bags),
                              rows.to(device), shape, source.sparse);
    }
    const at::IntArrayRef size = C10_AS_INTARRAYREF_SLOW(shape);
    const std::array matrix{source.bags.count(rows.numel()), c10::multiply_integers(size.slice(1))};
    const bool may_share = source.may_defer && table != nullptr;
    const size_t place =
        may_share ? places_.try_emplace({table, source.sparse}, summed_.size()).first->second
                  : summed_.size();
    if (place == summed_.size()) {
      summed_.emplace_back();
      targets_.push_back({input, shape});
    }
    summed_[place].push_back({gradient.sizes() == matrix ? gradient : gradient.reshape(matrix),
                              rows, size[0], source.bags, old_rows});
    return {};
  }

  const c10::intrusive_ptr<torch::CustomClassHolder> saved_;
  const std::vector<SavedLookup>& lookups_;
  const bool is_plain_;
  at::Tensor gradient_;
  std::vector<std::shared_ptr<UseLock::ReadGuard>> guards_;

  std::vector<std::vector<LookupGradient>> summed_;
  std::vector<Target> targets_;                       // of each of those
  std::map<std::pair<Table*, bool>, size_t> places_;  // among them, by table and whether sparse

  std::optional<KeptGradient> kept_;
  std::vector<std::pair<std::shared_ptr<Table>, const SavedLookup*>> deferred_;
};

class LookupRows : public torch::autograd::Function<LookupRows> {
 public:
  // Only the values are differentiable, so the other tensors stay inside `finish`.
  static at::Tensor forward(AutogradContext* context, at::TensorList /*values*/,
                            const std::function<at::Tensor(c10::IValue&)>& finish) {
    return finish(context->saved_data["lookups"]);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    TORCH_CHECK(!context->saved_data.empty(),
                "Trying to backward through a lookup a second time, "
                "but its rows have been freed. Give the first backward() retain_graph=True");
    const auto saved = context->saved_data["lookups"].toCapsule();
    const std::vector<SavedLookup>& lookups = static_cast<const Capsule&>(*saved).lookups;
    if (!compat::backward_keeps_graph() && lookups[0].source.rows.defined()) {
      context->saved_data.clear();
    }
    const sync_check::Declared no_wait;
    const auto pass = std::make_shared<Backward>(saved, compat::with_memory(gradients[0]));
    variable_list results = pass->run(*context);
    if (pass->has_tables() && compat::in_backward()) {
      compat::after_backward([pass] {
        const sync_check::Declared nor_here;
        pass->finish();
      });
    }
    return results;
  }
};

}  // namespace

at::Tensor tensor_of(const Moment& moment) {
  return tensor_of(std::array{moment.admissions, moment.moves, moment.rows});
}

Moment moment_in(const at::Tensor& tensor) {
  const at::Tensor on_host = tensor.is_cpu() ? tensor : tensor.cpu();
  const std::span numbers = span_of(on_host);
  return {numbers[0], numbers[1], numbers[2]};
}

bool needs_gradient(const at::Tensor& tensor) {
  return (at::GradMode::is_enabled() && tensor.requires_grad()) || compat::has_tangent(tensor);
}

at::Tensor with_gradient(at::Tensor result, std::vector<Source> sources) {
  const auto saved = c10::make_intrusive<Capsule>();
  std::vector<at::Tensor> inputs;
  // Of separate lookups, autograd would add the last one's gradient first.
  for (Source& source : std::views::reverse(sources)) {
    if (needs_gradient(source.values)) {
      const at::Tensor& values = inputs.emplace_back(std::move(source.values));
      saved->lookups.reserve(sources.size());
      saved->lookups.push_back({std::move(source), c10::SymDimVector(values.sym_sizes()),
                                values.device(), values.scalar_type()});
    }
  }
  if (inputs.empty()) {
    return result;
  }
  return LookupRows::apply(at::TensorList(inputs), std::function([&](c10::IValue& place) {
                             place = c10::IValue::make_capsule(saved);
                             return std::move(result);
                           }));
}

at::Tensor weighted_sums(const at::Tensor& found, const Bags& bags) {
  const at::Tensor weighted = found.mul(bags.weights.to(found.device()).unsqueeze(1));
  return weighted.new_zeros_symint({bags.offsets.sym_size(0) - 1, found.sym_size(1)})
      .index_add(0, bag_of_each(found, bags.offsets), weighted)
      .to(found.scalar_type());
}

}  // namespace pinion::embedding
