// Adds, reassigns and removes rows of a weight, and of everything that has an entry for each row.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "backend/runtime/internal_api.h"
#include "ops/memory/growable.h"

namespace pinion::embedding {

// A tensor with a row for each of the weight's, such as optimizer state. It may be sparse.
struct Follower {
  at::Tensor tensor;
  double fill;                     // of a row that starts afresh
  std::optional<at::Tensor> room;  // as for Resize
};

// Rows are CPU vectors.
struct RowEdit {
  int64_t row_count;   // afterwards
  at::Tensor dropped;  // rows that lose their id
  // Either moved[i] goes to dropped[i], or the added rows and then the dropped ones start afresh.
  at::Tensor moved{};
  at::Tensor words{};  // for their first values
  int64_t seed = 0;
  double deviation = 0;
};

class Renumbering;

// The constructor does all that can fail. Unless it is committed, the destructor undoes that.
class RowChange {
 public:
  // The first follower is the weight. `pending` are vectors of rows that await a backward pass.
  RowChange(const RowEdit& edit, std::vector<Follower> followers,
            const std::vector<at::Tensor>& pending);
  // For new ids: row i is what the row old_rows[i] was, or starts afresh if that is -1. This
  // changes only the weight's gradient and the pending rows, and the caller replaces its memory.
  RowChange(const at::Tensor& weight, const at::Tensor& old_rows,
            const std::vector<at::Tensor>& pending);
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

  explicit RowChange(at::Tensor weight) : weight_(std::move(weight)) {}

  void plan_pending(Renumbering& renumbering, const std::vector<at::Tensor>& pending);
  void plan_follower(const RowEdit& edit, const Follower& follower, bool is_weight);

  at::Tensor weight_;
  bool rewrites_weight_ = false;
  std::vector<Resize> resizes_;
  std::vector<Write> writes_;  // those that cannot fail
  std::vector<Write> undoes_;  // of those that can, and so are done already
  std::vector<std::pair<at::Tensor, at::Tensor>> replaced_;  // tensors and their new contents
};

// A new tensor whose row i is tensor[old_rows[i]], or `fill` if that is -1.
PINION_INTERNAL at::Tensor reordered(const at::Tensor& tensor, const at::Tensor& old_rows,
                                     double fill);

}  // namespace pinion::embedding
