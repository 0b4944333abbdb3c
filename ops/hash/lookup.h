// One checked and encoded query of one table, ready to run.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/hash_extension.h>

#include <optional>

#include "ops/hash/keys.h"

namespace pinion::hash {

class Lookup {
 public:
  // The arguments are those of ops.h. `table` must outlive this.
  Lookup(const at::Tensor& table, const at::Tensor& keys, const at::Tensor& query,
         const std::optional<at::Tensor>& valid);

  // An uninitialised tensor for the rows.
  [[nodiscard]] at::Tensor empty_rows() const;

  [[nodiscard]] at::Tensor find() const;

  // Finds and copies in one pass. Each row of `values`, and all of `out`, must be contiguous.
  // `fill` is a CPU scalar of their dtype. `rows` is from empty_rows(), or undefined.
  void gather(const at::Tensor& values, const at::Tensor& fill, const at::Tensor& out,
              const at::Tensor& rows) const;

 private:
  c10::Device device_;
  Queries queries_;
  PinionHashLookup request_{};
};

}  // namespace pinion::hash
