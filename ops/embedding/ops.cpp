// The operators of embeddings in compiled and exported graphs, and the gradients of all lookups.
// The rules for schemas and shapes are those of ops/hash/ops.h.
//
// `embedding_lookup` is an embedding in eval mode. `table` is a Table's handle alone, or the parts
// of a hash table whose rows are the weight's; then `kept` is from Table::keep_rows(). `mode` is
// "sum" or "mean" for bags; without it, offsets are only checked. The results are a matrix and the
// vector of rows, which with a handle ends with the table's moment. With `is_window`, the offsets
// need not start at the first id or end at the last, and the ids outside them count as misses.
//
// `embedding_follow` renumbers such rows in the backward pass. It takes the gradient only so that
// no compiler moves it into the forward pass.
#include "ops/hash/ops.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <torch/library.h>

#include "ops/embedding/lookups.h"
#include "ops/embedding/nulls.h"
#include "ops/hash/lookup.h"

namespace pinion::embedding {
namespace {

using ops::Optional;
using OutAndRows = std::tuple<at::Tensor, at::Tensor>;
using PoolMode = std::optional<std::string_view>;

std::shared_ptr<Table> live_table(const at::Tensor& handle) {
  std::shared_ptr<Table> table = Table::of(handle);
  TORCH_CHECK(table != nullptr, "compiled code uses an embedding that no longer exists");
  return table;
}

OutAndRows lookup_kernel(at::TensorList parts, const at::Tensor& all_ids, const Optional& text,
                         const at::Tensor& weight, PoolMode mode, const Optional& offsets,
                         bool include_last_offset, const Optional& weights, const Optional& padding,
                         const Optional& padding_text, const Optional& kept, bool /*sparse*/,
                         bool is_window) {
  BagInput input{offsets, include_last_offset, weights, mode == "mean", is_window};
  at::Tensor query = all_ids;
  std::array<int64_t, 2> outside{0, 0};
  if (is_window && offsets) {
    count_bags(input, all_ids.sym_sizes());
    const at::Tensor own = *(input.offsets = offsets->cpu());
    outside = {own[0].item<int64_t>(), all_ids.numel() - own[-1].item<int64_t>()};
    const int64_t length = all_ids.numel() - outside[0] - outside[1];
    TORCH_CHECK_VALUE(std::min({outside[0], outside[1], length}) >= 0 && !text,
                      "offsets must not decrease or pass the number of ids, ", all_ids.numel());
    query = all_ids.narrow(0, outside[0], length);
    input.weights = weights ? Optional(weights->narrow(0, outside[0], length)) : std::nullopt;
  }
  const std::shared_ptr<Table> table = parts.size() == 1 ? live_table(parts[0]) : nullptr;
  const auto column_of = [&](const Keys& keys) {
    return table ? table->column_of(keys)
                 : hash::column_of(keys, keys.text ? hash::kStrKind : hash::kNumberKind);
  };
  hash::Column ids = column_of({query, text});
  const auto own_padding =
      padding ? std::optional(column_of({*padding, padding_text})) : std::nullopt;
  const auto padded = [&](const at::Tensor& rows) {
    return is_window ? at::constant_pad_nd(rows, outside, -1) : rows;
  };
  const auto whole = [&](const at::Tensor& out) {
    return is_window && !mode ? at::constant_pad_nd(out, {0, 0, outside[0], outside[1]}) : out;
  };
  // Without a mode, the offsets are only checked.
  const Bags bags =
      (mode ? !table : offsets.has_value()) ? checked_bags(input, query.sizes(), weight) : Bags();
  if (table) {
    const auto [out, rows, moment] = evaluate({table.get(),
                                               weight,
                                               std::move(ids),
                                               mode ? std::optional(input) : std::nullopt,
                                               {.padding = own_padding}});
    return {whole(out),
            at::cat({padded(rows), tensor_of(moment).to(rows.device())}).to(weight.device())};
  }
  const at::Tensor nulls = nulls_of(ids, own_padding);
  const Optional valid = nulls.defined() ? Optional(nulls.logical_not()) : std::nullopt;
  const at::Tensor rows = hash::Lookup(hash::Table(parts), {query, text}, valid).find().view(-1);
  return {whole(pool(kept && kept->numel() > 0 ? *kept : weight, rows, mode ? bags : Bags())),
          padded(rows).to(weight.device())};
}

OutAndRows lookup_with_gradient(at::TensorList parts, const at::Tensor& query, const Optional& text,
                                const at::Tensor& weight, PoolMode mode, const Optional& offsets,
                                bool include_last_offset, const Optional& weights,
                                const Optional& padding, const Optional& padding_text,
                                const Optional& kept, bool sparse, bool is_window) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("pinion::embedding_lookup", "")
                             .typed<decltype(lookup_kernel)>();
  Bags bags;
  if (mode && at::GradMode::is_enabled()) {
    bags = traced_bags({offsets, include_last_offset, weights, mode == "mean"}, query.sym_sizes(),
                       weight);
  }
  const bool learns_weights = bags.learns_weights();
  Source source{.values = kept && kept->sym_size(0) > 0 ? *kept : weight,
                .bags = learns_weights ? Bags() : bags,
                .sparse = sparse,
                .handle = parts.size() == 1 ? parts[0] : at::Tensor()};
  at::Tensor out;
  at::Tensor numbers;
  {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const bool pools = !learns_weights;
    std::tie(out, numbers) =
        op.call(parts, query, text, weight, pools ? mode : std::nullopt, offsets,
                include_last_offset, weights, padding, padding_text, kept, sparse, is_window);
    source.rows = numbers.narrow_symint(0, 0, query.sym_numel());
    if (source.handle.defined()) {
      source.traced_moment = numbers.narrow_symint(0, query.sym_numel(), kMomentSize);
    }
  }
  out = with_gradient(std::move(out), {source});
  return {learns_weights ? weighted_sums(out, bags) : out, numbers};
}

at::Tensor follow_kernel(const at::Tensor& handle, const at::Tensor& rows, const at::Tensor& moment,
                         const at::Tensor& /*gradient*/, bool sparse) {
  TORCH_CHECK(!sparse,
              "a compiled graph cannot return an embedding's sparse gradient. Compile without "
              "fullgraph=True, which leaves the lookup outside the graph, or use sparse=False");
  const Moment then = moment_in(moment);
  const auto [now, row_count] = live_table(handle)->follow_rows(rows, then);
  TORCH_CHECK(row_count == then.rows,
              "the embedding has gained or lost rows between a compiled lookup and its "
              "backward pass. Call backward() first, or make the lookup in training mode");
  return now.to(rows.device(), at::kLong, false, true);
}

OutAndRows gather_with_gradient(at::TensorList table, const at::Tensor& query, const Optional& text,
                                const Optional& valid, const at::Tensor& values,
                                const std::optional<at::Scalar>& fill, bool sparse_grad) {
  auto [out, rows] = [&] {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return ops::hash_gather(table, query, text, valid, values, fill, sparse_grad);
  }();
  return {with_gradient(std::move(out), {{.values = values, .rows = rows, .sparse = sparse_grad}}),
          rows};
}

void gather_into_without_gradient(at::TensorList table, const at::Tensor& query,
                                  const Optional& text, const Optional& valid,
                                  const at::Tensor& values, const std::optional<at::Scalar>& fill,
                                  const at::Tensor& out) {
  TORCH_CHECK(!needs_gradient(values) && !needs_gradient(out),
              "gather: `out=` does not support gradients, but the values or `out` require them. "
              "Leave `out` out, or use torch.no_grad()");
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  ops::hash_gather_into(table, query, text, valid, values, fill, out);
}

TORCH_LIBRARY_FRAGMENT(pinion, library) {
  using c10::DispatchKey;
  const std::vector tags{at::Tag::pt2_compliant_tag, at::Tag::cudagraph_unsafe};
  library.def(
      "embedding_lookup(Tensor[] table, Tensor query, Tensor? text, Tensor weight, str? mode, "
      "Tensor? offsets, bool include_last_offset, Tensor? weights, Tensor? padding=None, "
      "Tensor? padding_text=None, Tensor? kept=None, bool sparse=False, bool is_window=False) -> "
      "(Tensor, Tensor)",
      tags);
  library.impl("embedding_lookup", DispatchKey::CompositeExplicitAutograd, TORCH_FN(lookup_kernel));
  library.impl("embedding_lookup", DispatchKey::Autograd, TORCH_FN(lookup_with_gradient));
  library.def(
      "embedding_follow(Tensor handle, Tensor rows, Tensor moment, Tensor gradient, bool sparse) "
      "-> Tensor",
      tags);
  library.impl("embedding_follow", DispatchKey::CompositeExplicitAutograd, TORCH_FN(follow_kernel));
  library.impl("hash_gather", DispatchKey::Autograd, TORCH_FN(gather_with_gradient));
  library.impl("hash_gather_into", DispatchKey::Autograd, TORCH_FN(gather_into_without_gradient));
}

}  // namespace
}  // namespace pinion::embedding
