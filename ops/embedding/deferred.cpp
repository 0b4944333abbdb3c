#include "ops/embedding/deferred.h"

#include <algorithm>
#include <iterator>

#include "backend/runtime/table_locks.h"
#include "backend/torch/compat.h"
#include "backend/torch/compat_autograd.h"
#include "ops/embedding/table.h"
#include "ops/embedding/vectors.h"
#include "ops/memory/recycled.h"

namespace pinion::embedding {

LookupGradient DeferredGradient::followed(const History& history) const {
  return {lookup.of_result, history.follow(lookup.rows, since), history.now().rows, lookup.bags,
          lookup.rows};
}

std::vector<LookupGradient> merged(std::vector<std::vector<LookupGradient>> by_table) {
  std::vector<LookupGradient> several;
  for (const std::vector<LookupGradient>& lookups : by_table) {
    several.insert(several.end(), lookups.begin(),
                   lookups.size() > 1 ? lookups.end() : lookups.begin());
  }
  std::vector<GroupedGradient> grouped;
  if (!several.empty()) {
    grouped = group_gradients(std::move(several));
  }
  std::vector<LookupGradient> results;
  results.reserve(by_table.size());
  std::vector<PoolJob> jobs;
  for (std::vector<LookupGradient>& lookups : by_table) {
    if (lookups.size() == 1) {
      results.push_back(std::move(lookups[0]));
      continue;
    }
    const std::span own = std::span(grouped).subspan(jobs.size(), lookups.size());
    int64_t count = 0;
    for (const GroupedGradient& each : own) {
      count += each.rows.numel();
    }
    const at::Tensor& like = lookups[0].of_result;
    const int64_t width = like.size(1);
    const LookupGradient& all = results.emplace_back(LookupGradient{
        recycled_empty({count, width}, like.options()), empty_vector(count), lookups[0].row_count});
    for (int64_t first = 0; auto& [rows, sums] : own) {
      std::ranges::copy(span_of(rows), span_of(all.rows).begin() + first);
      sums.out = compat::view_of(all.of_result, like.scalar_type(), {rows.numel(), width},
                                 {width, 1}, first * width);
      jobs.push_back(std::move(sums));
      first += rows.numel();
    }
  }
  pool(std::move(jobs));
  return results;
}

void DeferredGradients::set_optimizer(const std::shared_ptr<void>& optimizer) {
  const std::scoped_lock lock(fork_safe_mutex());
  optimizer_ = optimizer;
}

bool DeferredGradients::has_optimizer() const {
  const std::scoped_lock lock(fork_safe_mutex());
  return !optimizer_.expired();
}

void DeferredGradients::add(std::vector<DeferredGradient> gradients) {
  const std::scoped_lock lock(fork_safe_mutex());
  std::ranges::move(gradients, std::back_inserter(gradients_));
  size_ = gradients_.size();
}

std::vector<DeferredGradient> DeferredGradients::take() {
  const std::scoped_lock lock(fork_safe_mutex());
  size_ = 0;
  return std::exchange(gradients_, {});
}

bool Table::defers() const {
  const at::Tensor own = deferred_.has_optimizer() ? weight_.lock() : at::Tensor();
  return own.defined() && own.requires_grad() && compat::accumulates_unobserved(own);
}

void Table::with_deferred(const std::function<void(RowGradient sum, bool sparse)>& use) {
  const auto held = read_guard(true);
  const PlainTensors plain;
  const std::vector<DeferredGradient> taken = deferred_.take();
  if (taken.empty()) {
    return;
  }
  try {
    use(sum_gradients(merged({followed(taken)}))[0],
        std::ranges::all_of(taken, &DeferredGradient::sparse));
  } catch (...) {
    deferred_.add(taken);
    throw;
  }
}

std::vector<LookupGradient> Table::followed(std::span<const DeferredGradient> gradients) const {
  const at::Tensor own = weight();
  std::vector<LookupGradient> lookups;
  for (const DeferredGradient& gradient : gradients) {
    at::Tensor& values = lookups.emplace_back(gradient.followed(ids_.history())).of_result;
    if (values.device() != own.device() || values.dtype() != own.dtype()) {
      values = values.to(own.options());
    }
  }
  return lookups;
}

void Table::limit_deferred() {
  // Each keeps all of a result's gradient, so a long accumulation is summed now and then.
  constexpr size_t kMostDeferred = 16;
  if (deferred_.size() >= kMostDeferred) {
    with_deferred([&](const RowGradient& sum, bool sparse) {
      deferred_.add({{{sum.values, tensor_of(span_of(sum.rows)), ids_.rows()},
                      ids_.history().now(),
                      sparse}});
    });
  }
}

void Table::settle_gradient(bool is_sparse) {
  if (deferred_.size() == 0) {
    return;
  }
  with_deferred([&](const RowGradient& sum, bool sparse) {
    const at::Tensor own = weight();
    const at::Tensor added =
        is_sparse || sparse ? as_sparse(sum, own.sizes()) : as_dense(sum, own.size(0));
    at::Tensor& gradient = own.mutable_grad();
    // Only a dense tensor takes a sparse one.
    gradient = !gradient.defined()                          ? added
               : gradient.is_sparse() && !added.is_sparse() ? added.add(gradient)
                                                            : gradient.add(added);
  });
}

}  // namespace pinion::embedding
