#include "backend/torch/cuda_bridge.h"

#include <ATen/Context.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <vector>

#include "backend/torch/compat.h"
#include "backend/torch/guard.h"
#include "backend/torch/process_state.h"
#include "backend/torch/race_check.h"
#include "backend/torch/threads.h"

namespace pinion {
namespace {

std::string replacement;

constexpr const char* kBuiltIn = "cuda";

bool registered_driver_is_cudas() {
  return installed_runtime() != nullptr && installed_runtime()->cuda_extension() != nullptr;
}

Driver cuda_driver() {
  if (registered_driver_is_cudas()) {
    return installed_runtime()->driver();
  }
  TORCH_CHECK(has_cuda_driver(),
              "this build of Pinion cannot use the GPU, as it did not find the CUDA Toolkit. Put "
              "nvcc on PATH, and install torch-pinion again");
  return Driver::load(replacement.empty() ? kBuiltIn : replacement);
}

struct Adopted {
  c10::Storage storage;
  const Stream* owner;
  std::mutex mutex;  // guards `users`
  std::vector<const Stream*> users;
};

void release_adopted(void* context) {
  if (in_forked_child()) {
    return;
  }
  const void* address = static_cast<Adopted*>(context)->storage.data();
  if (address != nullptr && race_check::active()) {
    race_check::freed(address);
  }
  installed_runtime()->driver().deferred_frees().attempt(
      [adopted = std::shared_ptr<Adopted>(static_cast<Adopted*>(context))] {
        for (const Stream* user : adopted->users) {
          adopted->owner->wait(*user);
        }
      });
}

}  // namespace

bool torch_has_gpu() {
  static const bool kHasGpu = at::detail::getCUDAHooks().hasCUDA();
  return kHasGpu;
}

bool runs_on_cuda() {
  return registered_driver_is_cudas() && torch_has_gpu();
}

bool has_cuda_driver() {
  static const bool is_built = Driver::is_built_in(kBuiltIn);  // asks the file system
  return is_built || !replacement.empty();
}

// Separate from the registered runtime, which may have fewer devices. Its pools stay empty.
Runtime& cuda_runtime() {
  static auto* const instance = new Runtime(cuda_driver(), {}, torch_threads());
  return *instance;
}

void replace_cuda_driver(const std::string& path) {
  replacement = path;
}

const Stream& cuda_stream(const c10::Stream& stream) {
  Runtime& runtime = cuda_runtime();
  return runtime.device(stream.device_index())
      .borrow(runtime.cuda_extension()->borrow_stream(stream.native_handle()));
}

c10::Stream current_cuda_stream(c10::DeviceIndex index) {
  return c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream({c10::kCUDA, index});
}

c10::Stream exchange_cuda_stream(const c10::Stream& stream) {
  return c10::impl::getDeviceGuardImpl(c10::kCUDA)->exchangeStream(stream);
}

std::optional<c10::Stream> as_cuda_stream(const Stream& stream) {
  static const bool kHandlesAreNative = [] {
    void* per_thread = reinterpret_cast<void*>(2);  // NOLINT(performance-no-int-to-ptr): CUDA's.
    return runtime().cuda_extension()->borrow_stream(per_thread) == per_thread;
  }();
  if (!kHandlesAreNative || stream.handle() == nullptr) {
    return std::nullopt;
  }
  return compat::external_cuda_stream(static_cast<c10::DeviceIndex>(stream.device()),
                                      stream.handle());
}

bool is_cuda_pinned(const void* address) {
  return !in_forked_child() && torch_has_gpu() &&
         at::globalContext().isPinnedPtr(address, at::kCUDA);
}

c10::DataPtr adopt_cuda_memory(const c10::Storage& storage, c10::Device device) {
  const Stream& owner = cuda_stream(current_cuda_stream(device.index()));
  const Stream& user = current_stream(device);
  void* address = storage.mutable_data();
  return {address, new Adopted{.storage = storage, .owner = &owner, .mutex = {}, .users = {&user}},
          release_adopted, device};
}

bool record_adopted_use(const c10::DataPtr& data, const Stream& stream) {
  auto* adopted = data.cast_context<Adopted>(release_adopted);
  if (adopted == nullptr) {
    return false;
  }
  const std::scoped_lock lock(adopted->mutex);
  if (std::ranges::find(adopted->users, &stream) == adopted->users.end()) {
    adopted->users.push_back(&stream);
  }
  return true;
}

}  // namespace pinion
