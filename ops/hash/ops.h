// The `pinion::hash_*` operators, called through the dispatcher. HashMap and HashTensor, in C++ and
// in Python, are thin over these.
//
// A table is two tensors on one device: `keys` in row order, and `table`, an int64 tensor with one
// row for each line of backend/hash/layout.h. A query has any shape, and lies on the CPU or on the
// table's device. Where `valid` is given, a query whose element is false misses.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <tuple>

namespace pinion::ops {

// Returns `table`. Throws c10::ValueError for a repeated key.
at::Tensor hash_build(const at::Tensor& keys, int64_t seed);

// A contiguous copy of one of a table's tensors, in memory that suits random reads.
at::Tensor hash_copy(const at::Tensor& part, at::Device device, bool non_blocking);

// Rows in the query's shape, -1 for a miss.
at::Tensor hash_find(const at::Tensor& table, const at::Tensor& keys, const at::Tensor& query,
                     const std::optional<at::Tensor>& valid);

// Returns the queried rows of `values`, and their numbers. A missing row is `fill`, by default NaN
// or -1; for bool and unsigned values the default is to throw c10::IndexError.
std::tuple<at::Tensor, at::Tensor> hash_gather(const at::Tensor& table, const at::Tensor& keys,
                                               const at::Tensor& values, const at::Tensor& query,
                                               const std::optional<at::Tensor>& valid,
                                               const std::optional<at::Scalar>& fill);

// `out` has the result's shape, or is empty and gets it. If this throws, `out` is unchanged.
void hash_gather_into(const at::Tensor& table, const at::Tensor& keys, const at::Tensor& values,
                      const at::Tensor& query, const std::optional<at::Tensor>& valid,
                      const std::optional<at::Scalar>& fill, const at::Tensor& out);

}  // namespace pinion::ops
