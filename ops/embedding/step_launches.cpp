// Launches optimizer steps, as kernels.h describes.
#include <c10/util/flat_hash_map.h>

#include "backend/torch/compat.h"
#include "backend/torch/guard.h"
#include "backend/torch/race_check.h"
#include "backend/torch/threads.h"
#include "ops/aten/rows.h"
#include "ops/embedding/launches.h"
#include "ops/memory/packed_copies.h"
#include "ops/memory/recycled.h"

namespace pinion::embedding {
namespace {

bool fits_kernels(const RowStep& step) {
  const auto has_no_gaps = [](const at::Tensor& tensor) {
    return !tensor.defined() || tensor.is_contiguous();
  };
  return kernel_type(step.weight.scalar_type()) && has_no_gaps(step.weight) &&
         has_no_gaps(step.squares) && has_no_gaps(step.averages);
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

// With `alone`, there is one step, and the driver gets no batch.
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
  // A kernel would still be writing them all, whatever these copies have waited for.
  for (const auto& [tensor, result] : results) {
    if (race_check::active() && is_pinion(tensor)) {
      race_check::Call("embedding step").access(tensor, &current_stream(tensor.device()), true);
    }
  }
}

void step_batch(std::span<RowStep* const> steps) {
  const bool is_done = fits_kernels(*steps[0]) && try_steps(steps, false);
  if (!is_done) {
    sum_first(steps);
  }
  for (RowStep* step : steps) {
    if (!is_done && !(fits_kernels(*step) && try_steps({&step, 1}, true))) {
      step_on_host(*step);
    }
    step->is_done = true;
  }
}

}  // namespace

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
           fits_kernels(step) == fits_kernels(first) && !step.weight.is_alias_of(first.weight) &&
           storages.insert(step.weight.storage().unsafeGetStorageImpl()).second;
  };
  in_batches(std::move(with_rows), joins, [&](std::span<RowStep* const> batch) {
    storages.clear();
    step_batch(batch);
  });
}

}  // namespace pinion::embedding
