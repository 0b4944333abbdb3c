// Adds, reassigns and removes rows of a weight, and of the other columns of its table.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "backend/runtime/internal_api.h"
#include "ops/embedding/history.h"
#include "ops/memory/growable.h"

namespace pinion::embedding {

// A tensor with a row for each id, such as a gradient or optimizer state. It may be sparse.
struct RowColumn {
  at::Tensor tensor;
  std::optional<double> fill;  // of a new id's row; without it, that starts as the weight's does
};

// The constructor does all that can fail. Unless it is committed, the destructor undoes that.
// Before a row moves or passes to another id, its tensor leaves any memory that others hold.
class RowChange {
 public:
  // Fills the given rows with the weights of the new ids, from the `first` on.
  using Initialize = std::function<void(const at::Tensor& rows, int64_t first)>;

  // With `initialize`, the added rows and then the dropped ones are new ids'. The first column is
  // the weight.
  RowChange(const std::vector<RowColumn>& columns, int64_t row_count, const Moves& moves,
            const Initialize& initialize);
  ~RowChange();
  RowChange(const RowChange&) = delete;
  RowChange& operator=(const RowChange&) = delete;

  void commit() noexcept;

 private:
  struct Write {
    at::Tensor table;
    at::Tensor rows;
    at::Tensor values;
  };

  RowChange() = default;

  std::vector<Resize> resizes_;
  std::vector<Write> writes_;  // those that cannot fail
  std::vector<Write> undoes_;  // of those that can, and so are done already
  std::vector<std::pair<at::Tensor, at::Tensor>> replaced_;  // sparse tensors, and their contents
};

// A new tensor whose row i is the column's row old_rows[i]. Where that is -1, it has the column's
// fill or the row i of `weight`.
PINION_INTERNAL at::Tensor reordered(const RowColumn& column, const at::Tensor& old_rows,
                                     const at::Tensor& weight);

// Gives an existing tensor the memory and the shape of one with its dtype, device and layout.
void replace_contents(const at::Tensor& tensor, const at::Tensor& contents) noexcept;

}  // namespace pinion::embedding
