#include "ops/aten/fallback_counts.h"

#include <mutex>

#include "backend/torch/process_state.h"

namespace pinion {
namespace {

std::mutex mutex;  // guards counts()

// Never destroyed, as autograd's threads may outlive static destructors.
std::map<std::string, int64_t>& counts() {
  static auto* const instance = new std::map<std::string, int64_t>;
  return *instance;
}

}  // namespace

void count_staged_call(const std::string& operator_name) {
  const std::scoped_lock lock(mutex);
  ++counts()[operator_name];
}

std::map<std::string, int64_t> fallback_counts() {
  if (in_forked_child()) {  // it runs no operators, and the lock may never be released
    return {};
  }
  const std::scoped_lock lock(mutex);
  return counts();
}

}  // namespace pinion
