#include "ops/embedding/kernels.h"

#include <ATen/ops/view_as_real.h>

#include <numbers>
#include <optional>

#include "backend/embedding/cpu_kernels.h"
#include "backend/embedding/rules.h"
#include "backend/torch/threads.h"
#include "ops/aten/driver_type.h"
#include "ops/aten/rows.h"
#include "ops/hash/relabel.h"
#include "ops/hash/table.h"
#include "ops/memory/launch_context.h"
#include "ops/memory/recycled.h"

namespace pinion::embedding {
namespace {

std::optional<PinionType> kernel_type(at::ScalarType dtype) {
  return c10::isFloatingType(dtype) ? driver_type(dtype) : std::nullopt;
}

// A complex matrix as one of twice the width.
at::Tensor as_real(const at::Tensor& matrix) {
  return matrix.is_complex() ? at::view_as_real(matrix).flatten(1) : matrix;
}

// Null if the driver has no such kernel for this tensor.
template <class Function>
Function driver_kernel(const LaunchContext& launch, const at::Tensor& like,
                       Function PinionEmbeddingExtension::* kernel) {
  const Driver* driver = like.scalar_type() != at::kDouble ? launch.driver() : nullptr;
  return driver != nullptr ? driver->embedding_extension().*kernel : nullptr;
}

void check_memory(const at::Tensor& tensor) {
  if (tensor.defined()) {
    hash::check_storage(tensor, "an embedding's tensor");
  }
}

// The CPU's kernels read a CPU tensor where it is.
const void* input(LaunchContext& launch, bool by_driver, const at::Tensor& tensor) {
  check_memory(tensor);
  return !by_driver && tensor.defined() && tensor.is_cpu() ? launch.read(tensor)
                                                           : launch.upload(tensor);
}

void* output(LaunchContext& launch, const at::Tensor& tensor) {
  check_memory(tensor);
  return launch.write(tensor);
}

at::Tensor pool_scratch(const at::Tensor& table, int64_t positions) {
  return recycled_empty({static_cast<int64_t>(scratch_rows(positions)), table.size(1)},
                        table.options().dtype(real_dtype(table.scalar_type())));
}

bool try_pool(const at::Tensor& table, const at::Tensor& rows, const Bags& bags,
              const Pooled& pooled) {
  const std::optional<PinionType> type = kernel_type(table.scalar_type());
  LaunchContext launch(table.device(), "embedding pool");
  const auto kernel = driver_kernel(launch, table, &PinionEmbeddingExtension::pool);
  const bool by_driver = kernel != nullptr;
  if (!type || !(by_driver || launch.cpu_addressable()) ||
      (table.stride(1) != 1 && table.size(1) > 1)) {
    return false;
  }
  const at::Tensor scratch =
      bags.offsets.defined() ? pool_scratch(table, rows.numel()) : at::Tensor();
  const PinionEmbeddingPool request{
      .struct_size = sizeof(PinionEmbeddingPool),
      .type = *type,
      .width = static_cast<uint64_t>(table.size(1)),
      .table = input(launch, by_driver, table),
      .row_count = static_cast<uint64_t>(table.size(0)),
      .row_stride = static_cast<uint64_t>(table.stride(0)),
      .rows = static_cast<const int64_t*>(input(launch, by_driver, rows)),
      .count = static_cast<uint64_t>(rows.numel()),
      .offsets = static_cast<const int64_t*>(input(launch, by_driver, bags.offsets)),
      .weights = input(launch, by_driver, bags.weights),
      .divisors = output(launch, pooled.divisors),
      .scratch = output(launch, scratch),
      .out = output(launch, pooled.out),
      .bags = static_cast<uint64_t>(pooled.out.size(0))};
  return launch.run("embedding pool", kernel, request, [&] { cpu_pool(request, torch_threads()); });
}

// A contiguous copy for the CPU's kernels. They do not take integers or 8-bit floats.
at::Tensor for_cpu_kernels(const at::Tensor& tensor) {
  if (!tensor.defined()) {
    return {};
  }
  const at::ScalarType dtype = tensor.scalar_type();
  return tensor.cpu().to(kernel_type(dtype) ? dtype : real_dtype(dtype)).contiguous();
}

void pool_on_host(const at::Tensor& table, const at::Tensor& rows, const Bags& bags,
                  const Pooled& pooled) {
  const auto [distinct, numbers] = hash::relabel(rows.cpu());
  const at::Tensor known = distinct.items.ge(0).logical_and_(distinct.items.lt(table.size(0)));
  const at::Tensor used = read_rows(table, distinct.items.masked_select(known));
  const at::Tensor places =
      known.cumsum(0).sub_(1).masked_fill_(known.logical_not(), -1).take(numbers);
  if (!bags.offsets.defined() && !kernel_type(table.scalar_type())) {  // a copy needs no arithmetic
    const at::Tensor bits = as_bits(used.cpu());
    const at::Tensor padded = bits.new_zeros({bits.size(0) + 1, bits.size(1)});
    padded.slice(0, 1).copy_(bits);
    as_bits(pooled.out).copy_(padded.index_select(0, places.add(1)));
    return;
  }
  const Pooled result = pool(for_cpu_kernels(used), places, bags);
  pooled.out.copy_(result.out);
  if (bags.mean) {
    pooled.divisors.copy_(result.divisors);
  }
}

bool try_step(const RowStep& step) {
  const at::Tensor& weight = step.weight;
  const std::optional<PinionType> type = kernel_type(weight.scalar_type());
  const auto is_packed = [](const at::Tensor& tensor) {
    return !tensor.defined() || tensor.is_contiguous();
  };
  LaunchContext launch(weight.device(), "embedding step");
  // An older driver would round to nearest.
  const bool needs_rounding =
      weight.itemsize() == 2 && launch.driver() != nullptr && launch.driver()->api().abi_minor < 2;
  const auto kernel =
      needs_rounding ? nullptr : driver_kernel(launch, weight, &PinionEmbeddingExtension::step);
  const bool by_driver = kernel != nullptr;
  if (!type || !(by_driver || launch.cpu_addressable()) || !is_packed(weight) ||
      !is_packed(step.squares) || !is_packed(step.averages)) {
    return false;
  }
  const at::Tensor gradient = step.gradient.contiguous();
  PinionEmbeddingStep request = step.numbers;
  request.struct_size = sizeof(request);
  request.type = *type;
  request.width = row_elements(weight);
  request.weight = output(launch, weight);
  request.row_count = weight.size(0);
  request.squares = output(launch, step.squares);
  request.averages = output(launch, step.averages);
  request.rows = static_cast<const int64_t*>(input(launch, by_driver, step.rows));
  request.gradient = input(launch, by_driver, gradient);
  request.count = gradient.size(0);
  return launch.run("embedding step", kernel, request, [&] {
    cpu_step(request, torch_threads(), best_vector_path(),
             step.places.defined() ? step.places.const_data_ptr<int64_t>() : nullptr);
  });
}

void step_on_host(const RowStep& step) {
  const auto fetch = [&](const at::Tensor& tensor) {
    return for_cpu_kernels(tensor.defined() && step.rows.defined() ? read_rows(tensor, step.rows)
                                                                   : tensor);
  };
  const RowStep on_host{.weight = fetch(step.weight),
                        .squares = fetch(step.squares),
                        .averages = fetch(step.averages),
                        .rows = {},
                        .gradient = for_cpu_kernels(step.gradient),
                        .numbers = step.numbers,
                        .places = step.rows.defined() ? step.rows.cpu() : at::Tensor()};
  step_rows(on_host);
  // Every upload comes before the first write, as it may run out of memory.
  std::vector<std::pair<at::Tensor, at::Tensor>> results;
  for (const auto member : {&RowStep::weight, &RowStep::squares, &RowStep::averages}) {
    if (const at::Tensor& tensor = step.*member; tensor.defined()) {
      results.emplace_back(tensor, (on_host.*member).to(tensor.options()));
    }
  }
  for (const auto& [tensor, result] : results) {
    step.rows.defined() ? write_rows(tensor, step.rows, result) : void(tensor.copy_(result));
  }
}

}  // namespace

at::ScalarType real_dtype(at::ScalarType dtype) {
  const bool is_wide =
      c10::toRealValueType(dtype) == at::kDouble || c10::isIntegralType(dtype, true);
  return is_wide ? at::kDouble : at::kFloat;
}

Pooled pool(const at::Tensor& table, const at::Tensor& rows, const Bags& bags) {
  const int64_t count = bags.count(rows.numel());
  const at::ScalarType real = real_dtype(table.scalar_type());
  Pooled pooled{.out = recycled_empty({count, table.size(1)}, table.options()),
                .divisors = bags.mean ? table.new_empty({count}, real) : at::Tensor()};
  if (pooled.out.numel() == 0) {
    return pooled;
  }
  Bags own = bags;
  if (bags.weights.defined()) {
    own.weights = bags.weights.to(real).contiguous();
  }
  const at::Tensor source = as_real(table.resolve_conj().resolve_neg());
  const Pooled target{.out = as_real(pooled.out), .divisors = pooled.divisors};
  if (!try_pool(source, rows, own, target)) {
    for (at::Tensor* tensor : {&own.offsets, &own.weights}) {
      *tensor = tensor->defined() ? tensor->cpu() : *tensor;
    }
    pool_on_host(source, rows, own, target);
  }
  return pooled;
}

std::vector<at::Tensor> reserve_for_pool(const at::Tensor& table, int64_t positions,
                                         const Bags& bags) {
  const int64_t count = bags.count(positions);
  std::vector reserved{recycled_empty({count, table.size(1)}, table.options())};
  if (bags.offsets.defined()) {
    reserved.push_back(pool_scratch(table, positions));
  }
  if (!table.is_cpu()) {
    for (const int64_t indices : {positions, positions, positions, count + 1, count}) {
      reserved.push_back(table.new_empty({indices}, at::kLong));
    }
    const LaunchContext launch(table.device());
    if (driver_kernel(launch, table, &PinionEmbeddingExtension::pool) == nullptr &&
        !launch.cpu_addressable()) {
      reserved.push_back(table.new_empty({positions, table.size(1)}));
    }
  }
  return reserved;
}

void step_rows(const RowStep& step) {
  if (step.gradient.numel() > 0 && !try_step(step)) {
    step_on_host(step);
  }
}

void initialize_rows(const at::Tensor& out, const at::Tensor& words, int64_t seed,
                     const Initializer& initializer) {
  Initializer own = initializer;
  own.scale /= out.is_complex() && !own.uniform ? std::numbers::sqrt2 : 1;
  const at::Tensor real = as_real(out);
  const std::optional<PinionType> type = kernel_type(real.scalar_type());
  const at::Tensor drawn =
      type && out.is_cpu() ? real
                           : recycled_empty(real.sizes(), type ? real.scalar_type() : at::kFloat);
  cpu_initialize({.keys = {static_cast<const uint64_t*>(words.const_data_ptr()),
                           static_cast<size_t>(words.numel())},
                  .seed = static_cast<uint64_t>(seed),
                  .initializer = own,
                  .type = type.value_or(PINION_TYPE_FLOAT32),
                  .width = static_cast<uint64_t>(real.size(1)),
                  .out = drawn.mutable_data_ptr()},
                 torch_threads());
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
