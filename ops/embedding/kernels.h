// Runs an embedding kernel where the tensors are: on the CPU, through the driver's extension, or
// else on host copies of only the rows in use. Index tensors are contiguous int64, on any device.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/embedding_extension.h>

#include <cstdint>
#include <span>
#include <vector>

#include "backend/embedding/cpu_kernels.h"

namespace pinion::embedding {

// The dtype of optimizer state, per-sample weights and divisors.
at::ScalarType real_dtype(at::ScalarType dtype);

// The positions of a vector of rows, cut into bags. See PinionEmbeddingPool.
struct Bags {
  at::Tensor offsets{};  // with the end; undefined if each position is its own result
  at::Tensor weights{};  // undefined if all are 1
  bool mean = false;

  [[nodiscard]] int64_t count(int64_t positions) const {
    return offsets.defined() ? offsets.size(0) - 1 : positions;
  }
  [[nodiscard]] bool learns_weights() const { return weights.defined() && weights.requires_grad(); }
};

struct PoolJob {
  at::Tensor table;  // a matrix, of any dtype and strides
  at::Tensor rows;
  Bags bags;
  at::Tensor out{};  // on the table's device. It may be some columns of a matrix, of any dtype
};

// Jobs with one device and dtype share a launch, or one parallel region. Autograd sees none of it.
void pool(std::vector<PoolJob> jobs);
at::Tensor pool(const at::Tensor& table, const at::Tensor& rows, const Bags& bags);

// Allocates as much as pool() will, besides `out`. Memory that is freed just before a call is there
// for it.
void reserve_for_pool(const PoolJob& job, std::vector<at::Tensor>& reserved);

// See PinionEmbeddingStep. The tensors' first dimension is the rows.
struct RowStep {
  at::Tensor weight;
  at::Tensor squares;
  at::Tensor averages;
  at::Tensor rows;
  at::Tensor gradient;
  PinionEmbeddingStep numbers;  // only the rule, the doubles and the seed are read
  PoolJob sums{};               // gives the gradient, if that is undefined. It has no `out`
  at::Tensor places{};          // as in CpuStep
  bool is_done = false;         // tells which steps were taken, if one fails
};

// Steps with one device, dtype and rule share their launches, or one parallel region.
void step_rows(std::span<RowStep> steps);

// Writes each key's initial values to a row of the contiguous matrix `out`. `words` are on the CPU.
void initialize_rows(const at::Tensor& out, const at::Tensor& words, int64_t seed,
                     const Initializer& initializer);

// table[rows] = values, which has one row for each, or one for all.
void write_rows(const at::Tensor& table, const at::Tensor& rows, const at::Tensor& values);

// table[rows].
at::Tensor read_rows(const at::Tensor& table, const at::Tensor& rows);

}  // namespace pinion::embedding
