// `pinion::embedding_lookup`: an embedding in eval mode, as torch.compile and torch.export see it.
//
// `table` is a Core's handle alone, or the parts of a table whose rows are the weight's. `mode` is
// "sum" or "mean" for bags; without it, offsets are only checked. The results are a matrix, and the
// vector of rows. The rules for schemas and shapes are those of ops/hash/ops.h.
#include "ops/hash/ops.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "ops/embedding/core.h"
#include "ops/hash/lookup.h"

namespace pinion::embedding {
namespace {

using ops::Optional;
using OutAndRows = std::tuple<at::Tensor, at::Tensor>;
using PoolMode = std::optional<std::string_view>;

OutAndRows lookup_kernel(at::TensorList table, const at::Tensor& query, const Optional& text,
                         const at::Tensor& weight, PoolMode mode, const Optional& offsets,
                         bool include_last_offset, const Optional& weights) {
  Bags bags;
  if (mode || offsets) {
    const Bags given = make_bags({offsets, include_last_offset, weights, mode == "mean"},
                                 query.sym_sizes(), weight);
    check_offsets(given, query.numel());
    bags = mode ? given : bags;
  }
  if (table.size() != 1) {
    const at::Tensor rows = hash::Lookup(hash::Table(table), {query, text}).find().view(-1);
    return {pool(weight, rows, bags).out, rows.to(weight.device())};
  }
  const std::shared_ptr<Core> core = Core::with_id(table[0].item<int64_t>());
  TORCH_CHECK(core != nullptr, "compiled code uses an embedding that no longer exists");
  const auto [out, rows] = core->evaluate(weight, {query, text}, bags);
  return {out, rows.to(weight.device())};
}

class TracedPool : public torch::autograd::Function<TracedPool> {
 public:
  static torch::autograd::variable_list forward(torch::autograd::AutogradContext* context,
                                                const at::Tensor& weight,
                                                const std::function<OutAndRows()>& run,
                                                const Bags& bags) {
    auto [out, rows] = run();
    context->mark_non_differentiable({rows});
    context->save_for_backward({rows, bags.offsets, bags.weights});
    context->saved_data["shape"] = weight.sym_sizes();
    context->saved_data["mean"] = bags.mean;
    return {out, rows};
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const torch::autograd::variable_list saved = context->get_saved_variables();
    const Bags bags{
        .offsets = saved[1], .weights = saved[2], .mean = context->saved_data["mean"].toBool()};
    return {hash::gradient_of_rows(saved[0], spread_gradient(gradients[0], saved[0], bags),
                                   context->saved_data["shape"].toSymIntVector(), false),
            at::Tensor(), at::Tensor()};
  }
};

OutAndRows lookup_with_gradient(at::TensorList table, const at::Tensor& query, const Optional& text,
                                const at::Tensor& weight, PoolMode mode, const Optional& offsets,
                                bool include_last_offset, const Optional& weights) {
  const auto run = [&](PoolMode own_mode) {
    static const auto op = c10::Dispatcher::singleton()
                               .findSchemaOrThrow("pinion::embedding_lookup", "")
                               .typed<decltype(lookup_kernel)>();
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return op.call(table, query, text, weight, own_mode, offsets, include_last_offset, weights);
  };
  const bool learns_weights = mode && weights && weights->requires_grad();
  if (!at::GradMode::is_enabled() || !(weight.requires_grad() || learns_weights)) {
    return run(mode);
  }
  const Bags bags = mode ? make_bags({offsets, include_last_offset, weights, mode == "mean"},
                                     query.sym_sizes(), weight)
                         : Bags();
  const torch::autograd::variable_list results = TracedPool::apply(
      weight,
      std::function<OutAndRows()>([&] { return run(learns_weights ? std::nullopt : mode); }),
      learns_weights ? Bags() : bags);
  return {learns_weights ? weighted_sums(results[0], results[1], bags) : results[0], results[1]};
}

TORCH_LIBRARY_FRAGMENT(pinion, library) {
  library.def(
      "embedding_lookup(Tensor[] table, Tensor query, Tensor? text, Tensor weight, str? mode, "
      "Tensor? offsets, bool include_last_offset, Tensor? weights) -> (Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag, at::Tag::cudagraph_unsafe});
  library.impl("embedding_lookup", c10::DispatchKey::CompositeExplicitAutograd,
               TORCH_FN(lookup_kernel));
  library.impl("embedding_lookup", c10::DispatchKey::Autograd, TORCH_FN(lookup_with_gradient));
}

}  // namespace
}  // namespace pinion::embedding
