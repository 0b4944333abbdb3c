#include "backend/torch/registration.h"

#include <c10/core/DeviceType.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <utility>

#include "backend/torch/compat.h"
#include "backend/torch/cpu_redirect.h"
#include "backend/torch/device_allocator.h"
#include "backend/torch/generator.h"
#include "backend/torch/guard.h"
#include "backend/torch/hooks.h"
#include "backend/torch/pinned_allocator.h"
#include "backend/torch/process_state.h"
#include "backend/torch/profiling.h"
#include "backend/torch/threads.h"

namespace pinion {
namespace {

// PyTorch accepts other names, but then fails to parse them or takes them for a built-in device.
bool is_usable_name(const std::string& name) {
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || c == '_'; };
  if (name.empty() || !std::ranges::all_of(name, is_letter)) {
    return false;
  }
  try {
    [[maybe_unused]] const c10::Device existing(name);
    return false;
  } catch (const c10::Error&) {
    return true;
  }
}

}  // namespace

std::string choose_device_name(const std::optional<std::string>& requested) {
  if (c10::is_privateuse1_backend_registered()) {
    std::string given = c10::get_privateuse1_backend();
    TORCH_CHECK(!requested || *requested == given, "register: asked for the name '", *requested,
                "', but the device is already named '", given,
                "', and PyTorch allows one name for each process. Leave `name` out");
    return given;
  }
  std::string name = requested.value_or("pinion");
  TORCH_CHECK_VALUE(is_usable_name(name), "register: cannot name the device '", name,
                    "'. Use lower-case letters and underscores, and no name of PyTorch's own");
  return name;
}

void install_backend(const Options& options, const std::optional<std::string>& name,
                     void (*check)(const Driver&)) {
  static std::mutex mutex;  // guards `installed`
  static std::optional<Options> installed;
  const std::scoped_lock lock(mutex);

  const std::string device_name = choose_device_name(name);
  if (installed) {
    TORCH_CHECK(*installed == options, "register: Pinion is already registered, with the driver '",
                installed->driver, "' and other arguments than these. They cannot be changed; ",
                "repeat the first call's, or start a new process");
    return;
  }
  TORCH_CHECK(!hooks_are_taken(), "register: another backend already serves the device '",
              device_name, "', and PyTorch allows one for each process");

  auto opened = std::make_unique<Runtime>(Driver::load(options.driver), options, torch_threads());
  check(opened->driver());
  install_runtime(std::move(opened), options);
  c10::register_privateuse1_backend(device_name);
  install_guard();
  install_device_allocator();
  install_pinned_allocator();
  install_cpu_redirect();
  install_default_generators();
  install_profiler_clock();
  // The CPU's kernels are timed on the host, and PyTorch traces CUDA's by itself.
  if (is_opaque({kDeviceType, 0}) && runtime().cuda_extension() == nullptr) {
    install_kernel_trace();
  }
  install_hooks();
  installed = options;
}

std::vector<std::string> driver_devices(const std::string& name_or_path) {
  const Driver driver = Driver::load(name_or_path);
  std::optional<Runtime> opened;
  const Runtime* runtime = installed_runtime();
  if (runtime == nullptr || runtime->driver() != driver) {  // a driver must not be opened twice
    runtime = &opened.emplace(driver, Options());
  }
  std::vector<std::string> names;
  for (const auto& device : runtime->devices()) {
    names.push_back(device->name());
  }
  return names;
}

}  // namespace pinion
