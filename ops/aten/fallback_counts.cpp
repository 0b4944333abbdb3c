#include "ops/aten/fallback_counts.h"

#include <mutex>

#include "backend/torch/cuda_bridge.h"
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
  if (runtime().cuda_extension() != nullptr && !torch_has_gpu()) {
    TORCH_WARN_ONCE(
        "This PyTorch has no CUDA kernels, so Pinion runs most operators on the CPU and copies "
        "their tensors there and back. Install a CUDA build of PyTorch to run them on the GPU");
  }
  const std::scoped_lock lock(mutex);
  ++counts()[operator_name];
}

std::map<std::string, int64_t> fallback_counts() {
  if (in_forked_child()) {  // a child runs no operators, and may inherit the mutex locked
    return {};
  }
  const std::scoped_lock lock(mutex);
  return counts();
}

}  // namespace pinion
