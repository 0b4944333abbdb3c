// Launches pools, as kernels.h describes.
#include <ATen/core/LegacyTypeDispatch.h>

#include "backend/embedding/rules.h"
#include "backend/torch/threads.h"
#include "ops/aten/rows.h"
#include "ops/embedding/launches.h"
#include "ops/hash/relabel.h"
#include "ops/memory/packed_copies.h"
#include "ops/memory/recycled.h"

namespace pinion::embedding {
namespace {

// The elements of a pool's scratch and divisors, in whole cache lines.
int64_t scratch_size(const PoolJob& job) {
  const int64_t sums = static_cast<int64_t>(scratch_rows(job.rows.numel())) * job.table.size(1);
  const int64_t divisors = job.bags.mean ? job.bags.count(0) : 0;
  return job.bags.offsets.defined() ? (sums + divisors + 15) / 16 * 16 : 0;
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
  std::vector<const PinionEmbeddingPool*> addresses(jobs.size());
  std::ranges::transform(requests.each, addresses.begin(), [](const auto& each) { return &each; });
  const PinionEmbeddingPools batch{sizeof(batch), addresses.data(), jobs.size(),
                                   out_stride(*jobs[0])};
  const auto on_cpu = [&] { cpu_pool(requests.each, batch.out_stride, torch_threads()); };
  return alone ? launch.run("embedding pool", one, requests.each[0], on_cpu)
               : launch.run("embedding pool_many", many, batch, on_cpu);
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

}  // namespace

PoolRequests::PoolRequests(LaunchContext& launch, std::span<PoolJob* const> jobs, bool by_driver) {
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

}  // namespace pinion::embedding
