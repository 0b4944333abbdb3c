// The operators of embeddings in compiled and exported graphs, and the gradients of all lookups.
// The rules for schemas and shapes are those of ops/hash/ops.h.
//
// `embedding_lookup` is an embedding in eval mode. `table` is a Table's handle alone, or the parts
// of a hash table whose rows are the weight's; then `kept` is from Table::keep_rows(). `mode` is
// "sum" or "mean" for bags; without it, offsets are only checked. The results are a matrix and the
// vector of rows, which with a handle ends with the table's moment.
//
// `embedding_follow` renumbers such rows in the backward pass. It takes the gradient only so that
// no compiler moves it into the forward pass.
#include "ops/hash/ops.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/cat.h>
#include <torch/library.h>

#include "ops/embedding/nulls.h"
#include "ops/embedding/table.h"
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

OutAndRows lookup_kernel(at::TensorList parts, const at::Tensor& query, const Optional& text,
                         const at::Tensor& weight, PoolMode mode, const Optional& offsets,
                         bool include_last_offset, const Optional& weights, const Optional& padding,
                         const Optional& padding_text, const Optional& kept, bool /*sparse*/) {
  Bags bags;
  if (mode || offsets) {
    const Bags given = make_bags({offsets, include_last_offset, weights, mode == "mean"},
                                 query.sym_sizes(), weight);
    check_offsets(given, query.numel());
    bags = mode ? given : bags;
  }
  const std::shared_ptr<Table> table = parts.size() == 1 ? live_table(parts[0]) : nullptr;
  const auto column_of = [&](const Keys& keys) {
    return table ? table->column_of(keys)
                 : hash::column_of(keys, keys.text ? hash::kStrKind : hash::kNumberKind);
  };
  hash::Column ids = column_of({query, text});
  ids.null =
      nulls_of(ids, padding ? std::optional(column_of({*padding, padding_text})) : std::nullopt);
  if (table) {
    const Gathered found = table->evaluate(weight, ids, bags);
    return {found.out,
            at::cat({found.rows, found.moment.to(found.rows.device())}).to(weight.device())};
  }
  const Optional valid = ids.null.defined() ? Optional(ids.null.logical_not()) : std::nullopt;
  const at::Tensor rows = hash::Lookup(hash::Table(parts), {query, text}, valid).find().view(-1);
  return {pool(kept && kept->numel() > 0 ? *kept : weight, rows, bags).out,
          rows.to(weight.device())};
}

OutAndRows lookup_with_gradient(at::TensorList parts, const at::Tensor& query, const Optional& text,
                                const at::Tensor& weight, PoolMode mode, const Optional& offsets,
                                bool include_last_offset, const Optional& weights,
                                const Optional& padding, const Optional& padding_text,
                                const Optional& kept, bool sparse) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("pinion::embedding_lookup", "")
                             .typed<decltype(lookup_kernel)>();
  const bool learns = at::GradMode::is_enabled();
  const bool learns_weights = learns && mode && weights && weights->requires_grad();
  const Bags bags = mode && learns
                        ? make_bags({offsets, include_last_offset, weights, mode == "mean"},
                                    query.sym_sizes(), weight)
                        : Bags();
  const at::Tensor handle = parts.size() == 1 ? parts[0] : at::Tensor();
  const bool is_stale = kept && kept->sym_size(0) > 0;
  at::Tensor numbers;
  const Gathered found =
      with_gradient(is_stale ? *kept : weight, learns_weights ? Bags() : bags, sparse, handle, [&] {
        Gathered own;
        std::tie(own.out, numbers) =
            op.call(parts, query, text, weight, learns_weights ? std::nullopt : mode, offsets,
                    include_last_offset, weights, padding, padding_text, kept, sparse);
        own.rows = numbers.narrow_symint(0, 0, query.sym_numel());
        own.moment = handle.defined() ? numbers.narrow_symint(0, query.sym_numel(), kMomentSize)
                                      : at::Tensor();
        return own;
      });
  return {learns_weights ? weighted_sums(found.out, found.rows, bags) : found.out, numbers};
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
  const Gathered found = with_gradient(values, {}, sparse_grad, {}, [&] {
    const auto [out, rows] = ops::hash_gather(table, query, text, valid, values, fill, sparse_grad);
    return Gathered{out, rows};
  });
  return {found.out, found.rows};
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
      "Tensor? padding_text=None, Tensor? kept=None, bool sparse=False) -> (Tensor, Tensor)",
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
