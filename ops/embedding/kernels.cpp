#include "ops/embedding/kernels.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/view_as_real.h>
#include <c10/util/flat_hash_map.h>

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
#include "ops/memory/packed_copies.h"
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

template <class T = void>
const T* input(LaunchContext& launch, const at::Tensor& tensor) {
  check_memory(tensor);
  return static_cast<const T*>(launch.read(tensor));
}

void* output(LaunchContext& launch, const at::Tensor& tensor) {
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

template <class Request>
std::vector<const Request*> addresses_of(const std::vector<Request>& requests) {
  std::vector<const Request*> addresses(requests.size());
  std::ranges::transform(requests, addresses.begin(), [](const Request& each) { return &each; });
  return addresses;
}

bool is_alike(const at::Tensor& one, const at::Tensor& other) {
  return one.device() == other.device() && one.dtype() == other.dtype();
}

// The elements of a pool's scratch and divisors, in whole cache lines.
int64_t scratch_size(const PoolJob& job) {
  const int64_t sums = static_cast<int64_t>(scratch_rows(job.rows.numel())) * job.table.size(1);
  const int64_t divisors = job.bags.mean ? job.bags.count(0) : 0;
  return job.bags.offsets.defined() ? (sums + divisors + 15) / 16 * 16 : 0;
}

// The requests of pools that have one device and dtype. It owns their scratch.
class PoolRequests {
 public:
  PoolRequests(LaunchContext& launch, std::span<PoolJob* const> jobs, bool by_driver) {
    const at::Tensor& like = jobs[0]->table;
    std::vector<at::Tensor*> indices;
    int64_t size = 0;
    for (PoolJob* job : jobs) {
      indices.insert(indices.end(), {&job->rows, &job->bags.offsets, &job->bags.weights});
      size += scratch_size(*job);
    }
    if (!by_driver) {  // the CPU's kernels read a CPU tensor where it is
      std::erase_if(indices, [](at::Tensor* each) { return !each->defined() || each->is_cpu(); });
    }
    upload_together(indices, like.device());
    scratch_ = recycled_empty({size}, like.options().dtype(real_dtype(like.scalar_type())));
    auto* scratch = static_cast<std::byte*>(output(launch, scratch_));
    each.reserve(jobs.size());
    for (const PoolJob* job : jobs) {
      const auto& [table, rows, bags, out] = *job;
      const uint64_t sums = scratch_rows(rows.numel()) * table.size(1) * scratch_.itemsize();
      each.push_back({.struct_size = sizeof(PinionEmbeddingPool),
                      .type = kernel_type(table.scalar_type()).value_or(PINION_TYPE_BYTES),
                      .width = static_cast<uint64_t>(table.size(1)),
                      .table = input(launch, table),
                      .row_count = static_cast<uint64_t>(table.size(0)),
                      .row_stride = static_cast<uint64_t>(table.stride(0)),
                      .rows = input<int64_t>(launch, rows),
                      .count = static_cast<uint64_t>(rows.numel()),
                      .offsets = input<int64_t>(launch, bags.offsets),
                      .weights = input(launch, bags.weights),
                      .divisors = bags.mean ? scratch + sums : nullptr,
                      .scratch = bags.offsets.defined() ? scratch : nullptr,
                      .out = output(launch, out),
                      .bags = static_cast<uint64_t>(bags.count(rows.numel()))});
      scratch += scratch_size(*job) * scratch_.itemsize();
    }
  }

  std::vector<PinionEmbeddingPool> each;

 private:
  at::Tensor scratch_;
};

bool suits_kernels(const at::Tensor& table) {
  return kernel_type(table.scalar_type()) && (table.stride(1) == 1 || table.size(1) == 1) &&
         !table.is_neg();
}

// As in PinionEmbeddingPools.
uint64_t out_stride(const PoolJob& job) {
  return job.out.stride(0) == job.out.size(1) ? 0 : job.out.stride(0);
}

// With `alone`, there is one job, whose `out` is contiguous, and the driver gets no batch.
bool try_pools(std::span<PoolJob* const> jobs, bool alone) {
  const at::Tensor& like = jobs[0]->table;
  LaunchContext launch(like.device(), "embedding pool");
  const auto one = driver_kernel(launch, like, &PinionEmbeddingExtension::pool);
  const auto many = driver_kernel(launch, like, &PinionEmbeddingExtension::pool_many);
  const bool by_driver = alone ? one != nullptr : many != nullptr;
  if (!by_driver && (one != nullptr || !launch.cpu_addressable())) {
    return false;
  }
  const PoolRequests requests(launch, jobs, by_driver);
  const std::vector addresses = addresses_of(requests.each);
  const PinionEmbeddingPools batch{sizeof(batch), addresses.data(), jobs.size(),
                                   out_stride(*jobs[0])};
  const auto on_cpu = [&] { cpu_pool(requests.each, batch.out_stride, torch_threads()); };
  return alone ? launch.run("embedding pool", one, requests.each[0], on_cpu)
               : launch.run("embedding pool_many", many, batch, on_cpu);
}

// A contiguous copy for the CPU's kernels. They do not take integers or 8-bit floats.
at::Tensor for_cpu_kernels(const at::Tensor& tensor) {
  if (!tensor.defined()) {
    return {};
  }
  const at::ScalarType dtype = tensor.scalar_type();
  return tensor.cpu().to(kernel_type(dtype) ? dtype : real_dtype(dtype)).contiguous();
}

void pool_on_host(PoolJob job) {
  auto& [table, rows, bags, out] = job;
  download_together({&rows, &bags.offsets, &bags.weights});
  const auto [distinct, numbers] = hash::relabel(rows);
  const at::Tensor known = distinct.items.ge(0).logical_and_(distinct.items.lt(table.size(0)));
  const at::Tensor used = read_rows(table, distinct.items.masked_select(known));
  const at::Tensor places =
      known.cumsum(0).sub_(1).masked_fill_(known.logical_not(), -1).take(numbers);
  if (!bags.offsets.defined() && !kernel_type(table.scalar_type())) {  // a copy needs no arithmetic
    const at::Tensor bits = as_bits(used.cpu());
    const at::Tensor padded = bits.new_zeros({bits.size(0) + 1, bits.size(1)});
    padded.slice(0, 1).copy_(bits);
    as_bits(out).copy_(padded.index_select(0, places.add(1)));
    return;
  }
  out.copy_(pool(for_cpu_kernels(used), places, bags));
}

// For a job that no batch has taken.
void pool_alone(PoolJob job) {
  const at::Tensor target = job.out;
  const bool fits = target.is_contiguous() && target.dtype() == job.table.dtype();
  const at::Tensor own = fits ? target : recycled_empty(target.sizes(), job.table.options());
  job.table = as_real(job.table.resolve_conj().resolve_neg());
  job.out = as_real(own);
  if (!suits_kernels(job.table) || !try_pools(std::array{&job}, true)) {
    pool_on_host(job);
  }
  target.copy_(own);
}

bool suits_kernels(const RowStep& step) {
  const auto is_packed = [](const at::Tensor& tensor) {
    return !tensor.defined() || tensor.is_contiguous();
  };
  return kernel_type(step.weight.scalar_type()) && is_packed(step.weight) &&
         is_packed(step.squares) && is_packed(step.averages);
}

// Gives a gradient to each step that has only sums.
void sum_first(std::span<RowStep* const> steps) {
  std::vector<PoolJob> jobs;
  for (RowStep* step : steps) {
    if (!step->gradient.defined()) {
      PoolJob& job = jobs.emplace_back(std::move(step->sums));
      job.out = recycled_empty({step->rows.numel(), job.table.size(1)}, job.table.options());
      step->gradient = job.out.is_complex() ? at::view_as_real(job.out) : job.out;
    }
  }
  pool(std::move(jobs));
}

// `alone` is as for try_pools().
bool try_steps(std::span<RowStep* const> steps, bool alone) {
  const at::Tensor& like = steps[0]->weight;
  LaunchContext launch(like.device(), "embedding step");
  // An older driver would round to nearest.
  const bool needs_rounding =
      like.itemsize() == 2 && launch.driver() != nullptr && launch.driver()->api().abi_minor < 2;
  const auto one =
      needs_rounding ? nullptr : driver_kernel(launch, like, &PinionEmbeddingExtension::step);
  const auto many = driver_kernel(launch, like, &PinionEmbeddingExtension::step_many);
  const bool by_driver = alone ? one != nullptr : many != nullptr;
  if (!by_driver && (one != nullptr || !launch.cpu_addressable())) {
    return false;
  }
  std::vector<at::Tensor*> indices;
  std::vector<PoolJob*> fused;
  bool fuses = !by_driver;
  for (RowStep* step : steps) {
    indices.push_back(&step->rows);
    if (step->gradient.defined()) {
      step->gradient = step->gradient.contiguous();
    } else {
      fuses &= suits_kernels(fused.emplace_back(&step->sums)->table);
    }
  }
  if (!fuses) {
    sum_first(steps);
  }
  if (by_driver) {
    upload_together(indices, like.device());
  }
  std::optional<PoolRequests> sums;
  const PinionEmbeddingPool* next_sums =
      fuses && !fused.empty() ? sums.emplace(launch, fused, false).each.data() : nullptr;
  std::vector<CpuStep> requests;
  std::vector<const PinionEmbeddingStep*> addresses;
  requests.reserve(steps.size());
  for (const RowStep* step : steps) {
    const bool is_summed = step->gradient.defined();
    CpuStep& job = requests.emplace_back(
        CpuStep{step->numbers, is_summed ? PinionEmbeddingPool() : *next_sums++,
                step->places.defined() ? step->places.const_data_ptr<int64_t>() : nullptr});
    PinionEmbeddingStep& request = job.step;
    request.struct_size = sizeof(request);
    request.type = kernel_type(like.scalar_type()).value_or(PINION_TYPE_BYTES);
    request.width = row_elements(step->weight);
    request.weight = output(launch, step->weight);
    request.row_count = step->weight.size(0);
    request.squares = output(launch, step->squares);
    request.averages = output(launch, step->averages);
    request.rows = input<int64_t>(launch, step->rows);
    request.gradient = input(launch, step->gradient);
    request.count = (is_summed ? step->gradient : step->rows).size(0);
    addresses.push_back(&request);
  }
  const PinionEmbeddingSteps batch{sizeof(batch), addresses.data(), addresses.size()};
  const auto on_cpu = [&] { cpu_step(requests, torch_threads()); };
  return alone ? launch.run("embedding step", one, requests[0].step, on_cpu)
               : launch.run("embedding step_many", many, batch, on_cpu);
}

void step_on_host(const RowStep& step) {
  const auto fetch = [&](const at::Tensor& tensor) {
    return for_cpu_kernels(tensor.defined() && step.rows.defined() ? read_rows(tensor, step.rows)
                                                                   : tensor);
  };
  RowStep on_host{.weight = fetch(step.weight),
                  .squares = fetch(step.squares),
                  .averages = fetch(step.averages),
                  .rows = {},
                  .gradient = for_cpu_kernels(step.gradient),
                  .numbers = step.numbers,
                  .places = step.rows.defined() ? step.rows.cpu() : at::Tensor()};
  step_rows({&on_host, 1});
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

void step_batch(std::span<RowStep* const> steps) {
  const bool is_done = suits_kernels(*steps[0]) && try_steps(steps, false);
  if (!is_done) {
    sum_first(steps);
  }
  for (RowStep* step : steps) {
    if (!is_done && !(suits_kernels(*step) && try_steps({&step, 1}, true))) {
      step_on_host(*step);
    }
    step->is_done = true;
  }
}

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

void pool(std::vector<PoolJob> jobs) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::vector<PoolJob*> suited;
  for (PoolJob& job : jobs) {
    if (job.out.numel() == 0) {
      continue;
    }
    if (at::Tensor& weights = job.bags.weights; weights.defined()) {
      weights = weights.to(real_dtype(job.table.scalar_type())).contiguous();
    }
    const bool suits = suits_kernels(job.table) && job.out.dtype() == job.table.dtype();
    suits ? suited.push_back(&job) : pool_alone(job);
  }
  in_batches(
      std::move(suited),
      [](const std::vector<PoolJob*>& batch, const PoolJob& job) {
        return is_alike(job.table, batch[0]->table) && out_stride(job) == out_stride(*batch[0]);
      },
      [](std::span<PoolJob* const> batch) {
        if (!try_pools(batch, false)) {
          std::ranges::for_each(batch, [](const PoolJob* job) { pool_alone(*job); });
        }
      });
}

at::Tensor pool(const at::Tensor& table, const at::Tensor& rows, const Bags& bags) {
  at::Tensor out = recycled_empty({bags.count(rows.numel()), table.size(1)}, table.options());
  pool({{table, rows, bags, out}});
  return out;
}

void reserve_for_pool(const PoolJob& job, std::vector<at::Tensor>& reserved) {
  const auto& [table, rows, bags, out] = job;
  const int64_t positions = rows.numel();
  reserved.push_back(
      recycled_empty({scratch_size(job)}, table.options().dtype(real_dtype(table.scalar_type()))));
  if (!table.is_cpu()) {
    reserved.push_back(table.new_empty({(3 * positions) + bags.count(positions) + 8}, at::kLong));
    const LaunchContext launch(table.device());
    if (driver_kernel(launch, table, &PinionEmbeddingExtension::pool_many) == nullptr &&
        !launch.cpu_addressable()) {
      reserved.push_back(table.new_empty({positions + out.size(0), table.size(1)}));
    }
  }
}

void step_rows(std::span<RowStep> steps) {
  std::vector<RowStep*> with_rows;
  for (RowStep& step : steps) {
    step.is_done = (step.gradient.defined() ? step.gradient : step.rows).numel() == 0;
    step.is_done ? void() : with_rows.push_back(&step);
  }
  ska::flat_hash_set<const void*> storages;  // parameters that share one are stepped in turn
  const auto joins = [&](const std::vector<RowStep*>& batch, const RowStep& step) {
    const RowStep& first = *batch[0];
    return is_alike(step.weight, first.weight) && step.numbers.rule == first.numbers.rule &&
           suits_kernels(step) == suits_kernels(first) && !step.weight.is_alias_of(first.weight) &&
           storages.insert(step.weight.storage().unsafeGetStorageImpl()).second;
  };
  in_batches(std::move(with_rows), joins, [&](std::span<RowStep* const> batch) {
    storages.clear();
    step_batch(batch);
  });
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
