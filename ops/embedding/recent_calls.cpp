#include "ops/embedding/recent_calls.h"

#include <algorithm>
#include <vector>

#include "backend/embedding/cpu_kernels.h"
#include "backend/runtime/table_locks.h"
#include "backend/torch/compat_autograd.h"
#include "ops/embedding/vectors.h"

namespace pinion::embedding {
namespace {

// The checksum is the sum of these, so that rows can be taken out of it. A miss adds nothing.
uint64_t term(uint64_t position, int64_t row) {
  return static_cast<uint64_t>(row + 1) * (mix64(position) | 1U);
}

uint64_t checksum_of(std::span<const int64_t> rows) {
  uint64_t sum = rows.size() * 0xBF58476D1CE4E5B9;
  for (size_t i = 0; i < rows.size(); ++i) {
    sum += term(i + 1, rows[i]);
  }
  return sum;
}

}  // namespace

void RecentCalls::add(const at::Tensor& rows, const Hidden& hidden, const History& history) {
  uint64_t checksum = checksum_of(span_of(rows));
  for (const auto& [position, row] : hidden) {
    checksum += term(position + 1, row);
  }
  calls_.push_front({checksum, history.now().admissions, -1, hidden});
  calls_.resize(std::min(calls_.size(), kRemembered));
}

bool RecentCalls::restore(const at::Tensor& found, const History& history) {
  const std::span rows = span_of(found);
  std::vector<std::pair<int64_t, size_t>> by_age;  // serial numbers and positions, as a heap
  for (size_t i = 0; i < rows.size(); ++i) {
    if (rows[i] >= 0) {
      by_age.emplace_back(history.serial(rows[i]), i);
    }
  }
  std::ranges::make_heap(by_age);
  uint64_t checksum = checksum_of(rows);
  Call* match = nullptr;
  // Equal calls are repeated from the last to the first.
  const int pass = compat::backward_pass();
  const std::scoped_lock lock(fork_safe_mutex());
  for (auto call = calls_.begin(); call != calls_.end(); ++call) {
    for (; !by_age.empty() && by_age.front().first >= call->admissions; by_age.pop_back()) {
      checksum -= term(by_age.front().second + 1, rows[by_age.front().second]);
      std::ranges::pop_heap(by_age);
    }
    if (call->checksum == checksum) {
      match = &*call;
      if (std::exchange(call->repeated_in, pass) != pass) {
        break;
      }
    }
  }
  for (int64_t& row : rows) {
    row = match != nullptr && row >= 0 && history.serial(row) >= match->admissions ? -1 : row;
  }
  for (size_t i = 0; match != nullptr && i < match->hidden.size(); ++i) {
    rows[match->hidden[i].first] = -1;
  }
  return match != nullptr;
}

}  // namespace pinion::embedding
