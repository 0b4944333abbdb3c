#include "ops/embedding/deferred.h"

#include <algorithm>
#include <iterator>
#include <mutex>

#include "backend/runtime/table_locks.h"
#include "backend/torch/compat.h"
#include "ops/embedding/vectors.h"
#include "ops/memory/recycled.h"

namespace pinion::embedding {

KeptGradient::KeptGradient(const at::Tensor& gradient, bool is_private) {
  constexpr size_t kMostCopied = size_t{256} << 10U;  // which takes no time worth saving
  const at::Tensor rows = with_contiguous_rows(gradient);
  is_own_ = is_private || rows.nbytes() < kMostCopied || !compat::can_copy_on_write(rows);
  gradient_ =
      is_own_ && !is_private ? rows.clone(at::MemoryFormat::Contiguous) : rows.tensor_data();
  writes_ = compat::write_count(gradient_);
}

at::Tensor KeptGradient::secure() const {
  TORCH_CHECK(compat::write_count(gradient_) == writes_,
              "the gradient of an embedding's result was modified in place during the backward "
              "pass, and a fused optimizer still needs it. Hooks and autograd functions must not "
              "write to the gradients that they are given");
  if (is_own_ || !compat::storage_has_other_users(gradient_)) {
    return gradient_;
  }
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);  // the storage changes, and threads may share it
  return compat::can_copy_on_write(gradient_) ? compat::copy_on_write(gradient_)
                                              : gradient_.clone();
}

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

}  // namespace pinion::embedding
