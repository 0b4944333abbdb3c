// The `pinion::hash_*` operators: all that torch.compile and autograd need to see of a table.
//
// `table` is the parts of a hash::Table, or the handle of a hash::Map. `keys` or `query`, with
// `text`, are a pinion::Keys. A query is on the CPU or on the table's device. Where `valid` is
// given, a query whose element is false misses. Exported programs name these operators, so a schema
// may only gain arguments with defaults. The result shapes are in torch_pinion/_compile/shapes.py.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

#include "ops/hash/table.h"

namespace pinion::ops {

using Optional = std::optional<at::Tensor>;

// The table that an operator's first argument stands for.
hash::Table table_for(at::TensorList parts);

// Returns the queried rows of `values`, and their numbers. A missing row is `fill`, by default NaN
// or -1; for bool and unsigned values the default is to throw c10::IndexError.
std::tuple<at::Tensor, at::Tensor> hash_gather(at::TensorList table, const at::Tensor& query,
                                               const Optional& text, const Optional& valid,
                                               const at::Tensor& values,
                                               const std::optional<at::Scalar>& fill,
                                               bool sparse_grad);

// `out` has the result's shape, or is empty and is resized. If this throws, `out` is unchanged.
void hash_gather_into(at::TensorList table, const at::Tensor& query, const Optional& text,
                      const Optional& valid, const at::Tensor& values,
                      const std::optional<at::Scalar>& fill, const at::Tensor& out);

// The same for quantised rows, which have no gradient.
void hash_gather_quantized_into(at::TensorList table, const at::Tensor& query, const Optional& text,
                                const Optional& valid, const at::Tensor& stored,
                                at::ScalarType dtype, int64_t bits, at::IntArrayRef row_shape,
                                const std::optional<at::Scalar>& fill, const at::Tensor& out);

// Dequantises all rows.
at::Tensor hash_expand(const at::Tensor& stored, at::ScalarType dtype, int64_t bits,
                       at::IntArrayRef row_shape);

}  // namespace pinion::ops
