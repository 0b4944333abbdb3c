// Writes and reads rows, as kernels.h describes.
#include "ops/embedding/kernels.h"

#include <numbers>

#include "backend/torch/threads.h"
#include "ops/aten/rows.h"
#include "ops/embedding/launches.h"
#include "ops/memory/packed_copies.h"
#include "ops/memory/recycled.h"

namespace pinion::embedding {
namespace {

bool try_initialize_on_device(const at::Tensor& out, at::Tensor words, const Initialize& request) {
  LaunchContext launch(out.device(), "embedding initialize");
  const auto kernel = driver_kernel(launch, out, &PinionEmbeddingExtension::initialize);
  if (kernel == nullptr || request.initializer.is_truncated() || out.numel() == 0) {
    return false;
  }
  upload_together({&words}, out.device());
  const PinionEmbeddingInitialize own{.struct_size = sizeof(own),
                                      .type = request.type,
                                      .uniform = request.initializer.uniform ? 1U : 0U,
                                      .width = request.width,
                                      .seed = request.seed,
                                      .scale = static_cast<float>(request.initializer.scale),
                                      .shift = static_cast<float>(request.initializer.shift),
                                      .keys = input<uint64_t>(launch, words),
                                      .count = request.keys.size(),
                                      .out = output(launch, out)};
  return launch.run("embedding initialize", kernel, own, [&] {
    Initialize in_place = request;
    in_place.out = own.out;
    cpu_initialize(in_place, torch_threads());
  });
}

}  // namespace

at::ScalarType real_dtype(at::ScalarType dtype) {
  const bool is_wide =
      c10::toRealValueType(dtype) == at::kDouble || c10::isIntegralType(dtype, true);
  return is_wide ? at::kDouble : at::kFloat;
}

void initialize_rows(const at::Tensor& out, const at::Tensor& words, int64_t seed,
                     const Initializer& initializer) {
  const at::Tensor real = as_real(out);
  const std::optional<PinionType> type = kernel_type(real.scalar_type());
  Initialize request{.keys = {static_cast<const uint64_t*>(words.const_data_ptr()),
                              static_cast<size_t>(words.numel())},
                     .seed = static_cast<uint64_t>(seed),
                     .initializer = initializer,
                     .type = type.value_or(PINION_TYPE_FLOAT32),
                     .width = static_cast<uint64_t>(real.size(1)),
                     .out = nullptr};
  request.initializer.scale /= out.is_complex() && !initializer.uniform ? std::numbers::sqrt2 : 1;
  if (type && try_initialize_on_device(real, words, request)) {
    return;
  }
  const at::Tensor drawn =
      type && out.is_cpu() ? real
                           : recycled_empty(real.sizes(), type ? real.scalar_type() : at::kFloat);
  request.out = drawn.mutable_data_ptr();
  cpu_initialize(request, torch_threads());
  real.copy_(drawn);
}

void write_rows(const at::Tensor& table, const at::Tensor& rows, const at::Tensor& values) {
  if (!table.is_cpu() || !table.is_contiguous() || !values.is_contiguous()) {
    as_bits(table).index_put_({rows}, as_bits(values));
    return;
  }
  const uint64_t row_bytes = row_elements(table) * table.itemsize();
  cpu_scatter({.table = static_cast<std::byte*>(table.mutable_data_ptr()),
               .rows = {rows.const_data_ptr<int64_t>(), static_cast<size_t>(rows.numel())},
               .from = static_cast<const std::byte*>(values.const_data_ptr()),
               .from_stride = values.size(0) == 1 ? 0 : row_bytes,
               .row_bytes = row_bytes},
              torch_threads());
}

at::Tensor read_rows(const at::Tensor& table, const at::Tensor& rows) {
  return as_bits(table).index({rows}).view(table.scalar_type());
}

}  // namespace pinion::embedding
