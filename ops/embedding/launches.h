// What the files that launch embedding kernels share.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/view_as_real.h>

#include <optional>
#include <span>
#include <vector>

#include "ops/aten/driver_type.h"
#include "ops/embedding/kernels.h"
#include "ops/hash/table.h"
#include "ops/memory/launch_context.h"

namespace pinion::embedding {

inline std::optional<PinionType> kernel_type(at::ScalarType dtype) {
  return c10::isFloatingType(dtype) ? driver_type(dtype) : std::nullopt;
}

// A complex matrix as one of twice the width.
inline at::Tensor as_real(const at::Tensor& matrix) {
  return matrix.is_complex() ? at::view_as_real(matrix).flatten(1) : matrix;
}

// Null if the driver has no such kernel for this tensor.
template <class Function>
Function driver_kernel(const LaunchContext& launch, const at::Tensor& like,
                       Function PinionEmbeddingExtension::* kernel) {
  const Driver* driver = like.scalar_type() != at::kDouble ? launch.driver() : nullptr;
  return driver != nullptr ? driver->embedding_extension().*kernel : nullptr;
}

inline void check_memory(const at::Tensor& tensor) {
  if (tensor.defined()) {
    hash::check_storage(tensor, "an embedding's tensor");
  }
}

template <class T = void>
const T* input(LaunchContext& launch, const at::Tensor& tensor) {
  check_memory(tensor);
  return static_cast<const T*>(launch.read(tensor));
}

inline void* output(LaunchContext& launch, const at::Tensor& tensor) {
  check_memory(tensor);
  return launch.write(tensor);
}

// Calls run(batch) until each job has been in one. A batch starts with the first job that is left.
template <class Job, class Joins, class Run>
void in_batches(std::vector<Job*> jobs, const Joins& joins, const Run& run) {
  while (!jobs.empty()) {
    std::vector<Job*> batch;
    std::erase_if(jobs, [&](Job* job) {
      return (batch.empty() || joins(batch, *job)) && (batch.push_back(job), true);
    });
    run(std::span<Job* const>(batch));
  }
}

inline bool is_alike(const at::Tensor& one, const at::Tensor& other) {
  return one.device() == other.device() && one.dtype() == other.dtype();
}

inline bool suits_kernels(const at::Tensor& table) {
  return kernel_type(table.scalar_type()) && (table.stride(1) == 1 || table.size(1) == 1) &&
         !table.is_neg();
}

// A contiguous copy for the CPU's kernels. They do not take integers or 8-bit floats.
inline at::Tensor for_cpu_kernels(const at::Tensor& tensor) {
  if (!tensor.defined()) {
    return {};
  }
  const at::ScalarType dtype = tensor.scalar_type();
  return tensor.cpu().to(kernel_type(dtype) ? dtype : real_dtype(dtype)).contiguous();
}

// The requests of pools that have one device and dtype. It owns their scratch.
class PoolRequests {
 public:
  PoolRequests(LaunchContext& launch, std::span<PoolJob* const> jobs, bool by_driver);

  std::vector<PinionEmbeddingPool> each;

 private:
  at::Tensor scratch_;
};

}  // namespace pinion::embedding
