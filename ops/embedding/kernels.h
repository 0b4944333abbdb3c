// Runs an embedding kernel where the tensors are: on the CPU, through the driver's extension, or
// else on host copies of only the rows in use. Index tensors are contiguous int64, on any device.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/embedding_extension.h>

#include <cstdint>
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
};

struct Pooled {
  at::Tensor out;
  at::Tensor divisors;  // of a mean
};

// The table is a matrix, of any dtype and strides.
Pooled pool(const at::Tensor& table, const at::Tensor& rows, const Bags& bags);

// Allocates as much as pool() will. Memory that is freed just before a call is there for it.
std::vector<at::Tensor> reserve_for_pool(const at::Tensor& table, int64_t positions,
                                         const Bags& bags);

// See PinionEmbeddingStep. The tensors' first dimension is the rows.
struct RowStep {
  at::Tensor weight;
  at::Tensor squares;
  at::Tensor averages;
  at::Tensor rows;
  at::Tensor gradient;
  PinionEmbeddingStep numbers;  // only the rule, the doubles and the seed are read
  at::Tensor places{};          // as for cpu_step()
};

void step_rows(const RowStep& step);

// Writes each key's initial values to a row of the contiguous matrix `out`. `words` are on the CPU.
void initialize_rows(const at::Tensor& out, const at::Tensor& words, int64_t seed,
                     const Initializer& initializer);

// table[rows] = values, which has one row for each, or one for all.
void write_rows(const at::Tensor& table, const at::Tensor& rows, const at::Tensor& values);

// table[rows].
at::Tensor read_rows(const at::Tensor& table, const at::Tensor& rows);

}  // namespace pinion::embedding
