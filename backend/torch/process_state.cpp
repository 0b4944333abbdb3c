#include "backend/torch/process_state.h"

#include <c10/util/Exception.h>
#include <pthread.h>

#include <atomic>

namespace pinion {
namespace {

std::atomic<Runtime*> the_runtime = nullptr;
std::atomic<bool> forked = false;

}  // namespace

void install_runtime(std::unique_ptr<Runtime> runtime) {
  the_runtime = runtime.release();
  pthread_atfork([] { the_runtime.load()->lock_pools(); },
                 [] { the_runtime.load()->unlock_pools(); },
                 [] {
                   forked = true;
                   the_runtime.load()->unlock_pools();
                 });
}

Runtime& runtime() {
  Runtime* runtime = the_runtime;
  TORCH_CHECK(runtime != nullptr, "Pinion is not registered; call torch_pinion.register() first");
  TORCH_CHECK(!forked,
              "Pinion's devices and pinned memory cannot be used in a forked process. Keep workers "
              "on the CPU and let the parent pin and copy, or use the 'spawn' start method");
  return *runtime;
}

Runtime* installed_runtime() noexcept {
  return the_runtime;
}

bool in_forked_child() noexcept {
  return forked;
}

}  // namespace pinion
