#include "ops/embedding/row_change.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <c10/util/Exception.h>

#include "backend/torch/compat.h"
#include "backend/torch/compat_autograd.h"
#include "ops/aten/rows.h"
#include "ops/embedding/kernels.h"
#include "ops/hash/build.h"
#include "ops/hash/lookup.h"
#include "ops/hash/relabel.h"
#include "ops/memory/recycled.h"

namespace pinion::embedding {

// Sends the rows `from` to `to`, where -1 drops one, and leaves the others.
class Renumbering {
 public:
  Renumbering(at::Tensor from, at::Tensor to, int64_t row_count)
      : from_(std::move(from)), to_(std::move(to)), row_count_(row_count) {}

  // The reverse of `old_rows`.
  static Renumbering reversing(const at::Tensor& old_rows, int64_t old_count) {
    const at::Tensor kept = old_rows.ge(0).nonzero().view(-1);
    return {at::arange(old_count),
            at::full({old_count}, -1, at::kLong).index_put_({old_rows.take(kept)}, kept),
            old_rows.numel()};
  }

  // On the CPU; undefined if none changes.
  at::Tensor of_rows(const at::Tensor& rows) {
    if (from_.numel() == 0) {
      return {};
    }
    if (!table_) {
      table_ = hash::build(from_, 0, hash::fresh_seed());
    }
    const at::Tensor old = rows.cpu();
    const at::Tensor places = hash::Lookup(*table_, old).find();
    const at::Tensor hits = places.ge(0).nonzero().view(-1);
    return hits.numel() > 0 ? old.index_put({hits}, to_.take(places.take(hits))) : at::Tensor();
  }

  at::Tensor of_sparse(const at::Tensor& sparse) {
    auto [indices, values] = compat::indices_and_values(sparse);
    const at::Tensor numbers = of_rows(indices[0]);
    if (numbers.defined()) {
      const at::Tensor kept = numbers.ge(0).nonzero().view(-1);
      const at::Tensor own = indices.cpu().index_select(1, kept);
      own[0].copy_(numbers.take(kept));
      indices = own.to(indices.device());
      values = read_rows(values, kept);
    }
    at::DimVector size(sparse.sizes());
    size[0] = row_count_;
    return compat::sparse_of(indices, values, size, sparse.is_coalesced() && !numbers.defined());
  }

 private:
  at::Tensor from_;
  at::Tensor to_;
  int64_t row_count_;
  std::optional<hash::Table> table_;
};

// Delegating makes the destructor run if the rest throws.
RowChange::RowChange(const RowEdit& edit, std::vector<Follower> followers,
                     const std::vector<at::Tensor>& pending)
    : RowChange(followers.at(0).tensor) {
  rewrites_weight_ = edit.dropped.numel() > 0;
  if (weight_.grad().defined()) {
    followers.push_back({.tensor = weight_.grad(), .fill = 0, .room = {}});
  }
  at::Tensor from = edit.dropped;
  at::Tensor to = at::full(from.sizes(), -1, at::kLong);
  if (edit.moved.defined()) {
    from = at::cat({from, edit.moved});
    to = at::cat({to, edit.dropped.narrow(0, 0, edit.moved.numel())});
  }
  Renumbering renumbering(from, to, edit.row_count);
  plan_pending(renumbering, pending);
  for (const Follower& follower : followers) {
    if (follower.tensor.is_sparse()) {
      replaced_.emplace_back(follower.tensor, renumbering.of_sparse(follower.tensor));
    } else {
      plan_follower(edit, follower, &follower == followers.data());
    }
  }
}

RowChange::RowChange(const at::Tensor& weight, const at::Tensor& old_rows,
                     const std::vector<at::Tensor>& pending)
    : RowChange(weight) {
  rewrites_weight_ = true;
  if (!pending.empty()) {
    Renumbering renumbering = Renumbering::reversing(old_rows, weight.size(0));
    plan_pending(renumbering, pending);
  }
  if (weight.grad().defined()) {
    replaced_.emplace_back(weight.grad(), reordered(weight.grad(), old_rows, 0));
  }
}

void RowChange::plan_pending(Renumbering& renumbering, const std::vector<at::Tensor>& pending) {
  for (const at::Tensor& rows : pending) {
    if (const at::Tensor numbers = renumbering.of_rows(rows); numbers.defined()) {
      replaced_.emplace_back(rows, numbers.to(rows.device()));
    }
  }
}

void RowChange::plan_follower(const RowEdit& edit, const Follower& follower, bool is_weight) {
  const at::Tensor& tensor = follower.tensor;
  const int64_t added = std::max<int64_t>(edit.row_count - tensor.size(0), 0);
  const auto start_afresh = [&](const at::Tensor& rows, int64_t first) {
    if (is_weight) {
      draw_first_values(rows, edit.words.narrow(0, first, rows.size(0)), edit.seed, edit.deviation);
    } else {
      rows.fill_(follower.fill);
    }
    return rows;
  };
  const at::Tensor rows =
      edit.moved.defined() ? edit.dropped.narrow(0, 0, edit.moved.numel()) : edit.dropped;
  if (rows.numel() > 0) {
    at::DimVector shape = gathered_shape(tensor, rows);
    shape[0] = is_weight ? shape[0] : 1;
    const at::Tensor values = edit.moved.defined()
                                  ? read_rows(tensor, edit.moved)
                                  : start_afresh(recycled_empty(shape, tensor.options()), added);
    if (tensor.is_cpu() && tensor.is_contiguous()) {
      writes_.push_back({.table = tensor, .rows = rows, .values = values.contiguous()});
    } else {
      undoes_.push_back({.table = tensor, .rows = rows, .values = read_rows(tensor, rows)});
      write_rows(tensor, rows, values);
    }
  }
  const Resize& resize =
      resizes_.emplace_back(tensor, edit.row_count, follower.room.value_or(at::Tensor()));
  if (added > 0) {
    start_afresh(resize.added(), 0);
  }
}

RowChange::~RowChange() {
  resizes_.clear();  // the failure may have been a lack of memory
  try {
    for (const auto& [table, rows, values] : undoes_) {
      write_rows(table, rows, values);
    }
  } catch (const std::exception& error) {
    TORCH_WARN(
        "an embedding's rows could not be restored after a failed call. Load it from a "
        "checkpoint. The cause: ",
        error.what());
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): TensorIndex calls value() only after has_value().
void RowChange::commit() noexcept {
  undoes_.clear();
  for (Resize& resize : resizes_) {
    resize.commit();
  }
  for (const auto& [table, rows, values] : writes_) {
    write_rows(table, rows, values);
  }
  for (const auto& [tensor, contents] : replaced_) {
    tensor.is_sparse() ? tensor.set_data(contents) : compat::point_at(tensor, contents);
  }
  if (rewrites_weight_) {
    compat::mark_written(weight_);
  }
  compat::refresh_leaf_shape(weight_);
}

at::Tensor reordered(const at::Tensor& tensor, const at::Tensor& old_rows, double fill) {
  const at::AutoGradMode no_gradient(false);
  if (tensor.is_sparse()) {
    return Renumbering::reversing(old_rows, tensor.size(0)).of_sparse(tensor);
  }
  const at::Tensor kept = old_rows.ge(0).nonzero().view(-1);
  at::Tensor result =
      growable_empty(gathered_shape(tensor, old_rows), tensor.options()).fill_(fill);
  write_rows(result, kept, read_rows(tensor, old_rows.take(kept)));
  return result;
}

}  // namespace pinion::embedding
