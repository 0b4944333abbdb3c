#include "backend/torch/process_state.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <c10/util/Exception.h>
#include <pthread.h>

#include <atomic>
#include <mutex>

#include "backend/runtime/table_locks.h"
#include "backend/torch/compat.h"
#include "backend/torch/cuda_bridge.h"
#include "backend/torch/cuda_host_allocator.h"
#include "backend/torch/threads.h"

namespace pinion {
namespace {

std::mutex state_mutex;  // held to change the two pointers, and across fork()
std::atomic<Runtime*> the_runtime = nullptr;
std::atomic<PinnedSpace*> the_space = nullptr;
std::atomic<bool> forked = false;

void for_each_pool(void (Pool::*action)()) {
  if (PinnedSpace* space = the_space) {
    (space->pool().*action)();
  }
  if (const Runtime* runtime = the_runtime) {
    for (const auto& device : runtime->devices()) {
      (device->pool().*action)();
    }
  }
}

// A Prefetcher's thread may be drawing numbers. A DataLoader's forked worker would inherit the
// lock, and hang when it sets its seed.
std::mutex& cpu_generator_mutex() {
  return at::detail::getDefaultCPUGenerator().unsafeGetGeneratorImpl()->mutex_;
}

void before_fork() {
  pause_tables();  // first, as a change in progress may need the other locks
  cpu_generator_mutex().lock();
  state_mutex.lock();
  for_each_pool(&Pool::lock);
  fork_safe_mutex().lock();
}

void after_fork() {
  fork_safe_mutex().unlock();
  for_each_pool(&Pool::unlock);
  state_mutex.unlock();
  cpu_generator_mutex().unlock();
  resume_tables();
}

void after_fork_in_child() {
  forked = the_space != nullptr;
  after_fork();
}

std::unique_lock<std::mutex> lock_state() {
  watch_forks();
  return std::unique_lock(state_mutex);
}

void refuse_forked_child() {
  TORCH_CHECK(!forked,
              "Pinion's devices and pinned memory cannot be used in a forked process. Keep workers "
              "on the CPU and let the parent pin and copy, or use the 'spawn' start method");
}

int32_t device_of_thread() {
  const bool registered = the_runtime != nullptr && c10::impl::hasDeviceGuardImpl(kDeviceType);
  if (!registered && (the_space.load()->driver().cuda_extension() == nullptr || !torch_has_gpu())) {
    return 0;
  }
  return c10::impl::getDeviceGuardImpl(registered ? kDeviceType : c10::kCUDA)->getDevice().index();
}

std::unique_ptr<PinnedSpace> make_space(const Driver& driver) {
  return std::make_unique<PinnedSpace>(
      driver, [](const std::string& text) { TORCH_WARN(text); }, device_of_thread);
}

Driver default_pinning_driver() {
  if (torch_has_gpu() && has_cuda_driver()) {
    return cuda_runtime().driver();
  }
  if (torch_has_gpu()) {
    TORCH_WARN_ONCE(
        "Pinion was built without the CUDA Toolkit, so CUDA will not see its memory as pinned");
  }
  const Options defaults;
  return Runtime(Driver::load(defaults.driver), defaults, torch_threads()).driver();
}

// The proxy reads the_space, so this comes after that is set.
void share_with_cuda_if_it_can() {
  if (!torch_has_gpu()) {
    return;
  }
  const bool pins_for_cuda = the_space.load()->driver().cuda_extension() != nullptr;
  if (pins_for_cuda) {  // until this has run, ATen's is_pinned() does not ask CUDA
    at::globalContext().lazyInitDevice(at::kCUDA);
  }
  if (pins_for_cuda || the_runtime != nullptr) {
    install_cuda_host_proxy();
  }
}

}  // namespace

void watch_forks() {
  [[maybe_unused]] static const int watching =
      pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

void install_runtime(std::unique_ptr<Runtime> runtime, const Options& options) {
  refuse_forked_child();
  if (runtime->cuda_extension() != nullptr && torch_has_gpu()) {
    at::globalContext().lazyInitDevice(at::kCUDA);  // first, as it can fail
  }
  const auto lock = lock_state();
  PinnedSpace* earlier = the_space;
  if (earlier != nullptr && earlier->driver() == runtime->driver()) {
    earlier->configure(options);
  } else {
    if (earlier != nullptr) {
      earlier->trim();
      TORCH_CHECK(earlier->pool().stats().reserved_bytes.current == 0, "register: the driver '",
                  options.driver, "' cannot take over memory that '", earlier->driver().api().name,
                  "' has pinned. Register before pinning, or free that memory first");
    }
    auto space = make_space(runtime->driver());
    space->configure(options);
    the_space = space.release();  // `earlier` stays, as another thread may be reading it
  }
  the_runtime = runtime.release();
  share_with_cuda_if_it_can();
}

Runtime& runtime() {
  Runtime* runtime = the_runtime;
  TORCH_CHECK(runtime != nullptr, "Pinion is not registered; call torch_pinion.register() first");
  refuse_forked_child();
  return *runtime;
}

PinnedSpace& pinned_space() {
  refuse_forked_child();
  if (the_space == nullptr) {
    const auto lock = lock_state();
    if (the_space == nullptr) {
      the_space = make_space(default_pinning_driver()).release();
      share_with_cuda_if_it_can();
    }
  }
  return *the_space;
}

Runtime* installed_runtime() noexcept {
  return the_runtime;
}

PinnedSpace* installed_pinned_space() noexcept {
  return the_space;
}

bool in_forked_child() noexcept {
  return forked;
}

}  // namespace pinion
