#include "ops/embedding/row_change.h"

#include <ATen/ops/full.h>
#include <c10/util/Exception.h>

#include "backend/torch/compat.h"
#include "ops/aten/rows.h"
#include "ops/embedding/kernels.h"
#include "ops/embedding/vectors.h"
#include "ops/memory/recycled.h"

namespace pinion::embedding {
namespace {

// `renumber` changes a vector of rows in place, and drops one by making it -1.
at::Tensor renumbered(const at::Tensor& sparse, int64_t row_count,
                      const std::function<void(const at::Tensor&)>& renumber) {
  auto [indices, values] = compat::indices_and_values(sparse);
  at::DimVector size(sparse.sizes());
  size[0] = row_count;
  if (!renumber) {
    return compat::sparse_of(indices, values, size, sparse.is_coalesced());
  }
  const at::Tensor own = indices.cpu().clone(at::MemoryFormat::Contiguous);
  renumber(own[0]);
  const at::Tensor kept = own[0].ge(0).nonzero().view(-1);
  return compat::sparse_of(own.index_select(1, kept).to(indices.device()), read_rows(values, kept),
                           size);
}

}  // namespace

// Delegating makes the destructor run if the rest throws.
RowChange::RowChange(const std::vector<RowColumn>& columns, int64_t row_count, const Moves& moves,
                     const Initialize& initialize)
    : RowChange() {
  const bool reassigns = !moves.dropped.empty();
  const at::Tensor moved = tensor_of(moves.moved);
  const at::Tensor rows = tensor_of(
      std::span(moves.dropped).first(initialize ? moves.dropped.size() : moves.moved.size()));
  for (const auto& [tensor, fill] : columns) {
    if (tensor.is_sparse()) {
      const std::function<void(const at::Tensor&)> apply = std::bind_front(&Moves::apply, &moves);
      replaced_.emplace_back(tensor, renumbered(tensor, row_count, reassigns ? apply : nullptr));
      continue;
    }
    const auto start = [&](const at::Tensor& fresh, int64_t first) {
      fill ? void(fresh.fill_(*fill)) : initialize(fresh, first);
      return fresh;
    };
    const int64_t old_count = tensor.size(0);
    const at::Tensor target = resizes_.emplace_back(tensor, row_count, reassigns).result();
    if (row_count > old_count) {
      start(target.slice(0, old_count), 0);
    }
    if (rows.numel() == 0) {
      continue;
    }
    at::DimVector shape = gathered_shape(tensor, rows);
    shape[0] = fill ? 1 : shape[0];
    const at::Tensor values =
        initialize ? start(recycled_empty(shape, tensor.options()), row_count - old_count)
                   : read_rows(tensor, moved);
    if (tensor.is_cpu()) {
      writes_.push_back({.table = tensor, .rows = rows, .values = values.contiguous()});
    } else {
      undoes_.push_back({.table = target, .rows = rows, .values = read_rows(tensor, rows)});
      write_rows(target, rows, values);
    }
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
    replace_contents(tensor, contents);
  }
}

at::Tensor reordered(const RowColumn& column, const at::Tensor& old_rows,
                     const at::Tensor& weight) {
  const at::AutoGradMode no_gradient(false);
  const auto& [tensor, fill] = column;
  const at::Tensor kept = old_rows.ge(0).nonzero().view(-1);
  if (tensor.is_sparse()) {
    const at::Tensor new_rows =
        at::full({tensor.size(0)}, -1, at::kLong).index_put_({old_rows.take(kept)}, kept);
    return renumbered(tensor, old_rows.numel(),
                      [&](const at::Tensor& rows) { rows.copy_(new_rows.take(rows)); });
  }
  at::Tensor result = growable_empty(gathered_shape(tensor, old_rows), tensor.options());
  fill ? result.fill_(*fill) : result.copy_(weight);
  write_rows(result, kept, read_rows(tensor, old_rows.take(kept)));
  return result;
}

void replace_contents(const at::Tensor& tensor, const at::Tensor& contents) noexcept {
  tensor.is_sparse() ? tensor.set_data(contents) : compat::point_at(tensor, contents);
}

}  // namespace pinion::embedding
