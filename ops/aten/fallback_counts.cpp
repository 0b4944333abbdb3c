#include "ops/aten/fallback_counts.h"

#include <mutex>

#include "backend/torch/cuda_bridge.h"
#include "backend/torch/process_state.h"
#include "ops/aten/parts/parts.h"

namespace pinion {
namespace {

std::mutex mutex;  // guards counts()

struct Counts {
  int64_t calls = 0;
  int64_t bytes = 0;
};

// Never destroyed, as autograd's threads may outlive static destructors.
std::map<std::string, Counts>& counts() {
  static auto* const instance = new std::map<std::string, Counts>;
  return *instance;
}

}  // namespace

StagedCall::StagedCall(const std::string& operator_name, const Aliases& aliases)
    : aliases_(aliases) {
  abandon_parts(operator_name);
  if (runtime().cuda_extension() != nullptr && !torch_has_gpu()) {
    TORCH_WARN_ONCE(
        "This PyTorch has no CUDA kernels, so Pinion runs most operators on the CPU and copies "
        "their tensors there and back. Install a CUDA build of PyTorch to run them on the GPU");
  }
  const std::scoped_lock lock(mutex);
  Counts& own = counts()[operator_name];
  ++own.calls;
  bytes_ = &own.bytes;
}

StagedCall::~StagedCall() {
  const std::scoped_lock lock(mutex);
  *bytes_ += aliases_.staged_bytes();
}

std::map<std::string, int64_t> fallback_counts(bool bytes) {
  if (in_forked_child()) {  // a child runs no operators, and may inherit the mutex locked
    return {};
  }
  const std::scoped_lock lock(mutex);
  std::map<std::string, int64_t> chosen;
  for (const auto& [name, own] : counts()) {
    chosen[name] = bytes ? own.bytes : own.calls;
  }
  return chosen;
}

}  // namespace pinion
