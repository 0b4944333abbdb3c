#include "backend/runtime/runtime.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

namespace pinion {
namespace {

// Returns how many devices to use.
int32_t open(const Driver& driver, const Options& options, const PinionThreads& threads) {
  const int32_t wanted = options.devices.value_or(0);
  if (options.devices && (wanted < 1 || wanted > Runtime::kMaxDevices)) {
    throw std::invalid_argument("devices must be from 1 to " +
                                std::to_string(Runtime::kMaxDevices) + ", not " +
                                std::to_string(wanted));
  }
  std::vector<PinionOption> driver_options;
  driver_options.reserve(options.driver_options.size());
  for (const auto& [name, value] : options.driver_options) {
    driver_options.push_back({.name = name.c_str(), .value = value.c_str()});
  }
  const PinionConfig config{.struct_size = sizeof(PinionConfig),
                            .devices = wanted,
                            .options = driver_options.data(),
                            .option_count = driver_options.size(),
                            .threads = threads};
  int32_t found = 0;
  driver.check(driver.api().open(&config, &found), "open");
  if (const int32_t needed = std::max(wanted, 1); found < needed) {
    throw DriverError(PINION_UNSUPPORTED, "driver '" + std::string(driver.api().name) + "' has " +
                                              std::to_string(found) +
                                              " device(s), fewer than the " +
                                              std::to_string(needed) + " needed");
  }
  return options.devices.value_or(std::min(found, Runtime::kMaxDevices));
}

}  // namespace

Runtime::Runtime(const Driver& driver, const Options& options, const PinionThreads& threads,
                 WarningHandler warn)
    : driver_(driver),
      strict_lock_(options.strict_lock),
      pinned_memory_(driver_, options.strict_lock, std::move(warn)),
      pinned_pool_("Pinion's pinned pool", pinned_memory_,
                   options.pinned_memory_limit.value_or(Pool::kNoLimit)) {
  const int32_t count = open(driver_, options, threads);
  for (int32_t index = 0; index < count; ++index) {
    devices_.push_back(std::make_unique<Device>(
        driver_, index, options.device_memory_limit.value_or(Pool::kNoLimit)));
  }
  hash_extension_ = driver_.hash_extension();
}

Device& Runtime::device(int32_t index) {
  if (index < 0 || index >= device_count()) {
    throw std::invalid_argument("Pinion has no device " + std::to_string(index) + ": " +
                                std::to_string(device_count()) +
                                " device(s) are registered, numbered from 0");
  }
  return *devices_[index];
}

void* Runtime::allocate_pinned(size_t bytes) {
  try {
    return pinned_pool_.allocate(bytes);
  } catch (const OutOfMemory& error) {
    if (!strict_lock_) {
      throw;
    }
    throw OutOfMemory(error.what() + (" With strict_lock, all of it must be locked in RAM. " +
                                      PinnedMemory::lock_advice()));
  }
}

void Runtime::lock_pools() {
  pinned_pool_.lock();
  for (const auto& device : devices_) {
    device->pool().lock();
  }
}

void Runtime::unlock_pools() {
  for (const auto& device : devices_) {
    device->pool().unlock();
  }
  pinned_pool_.unlock();
}

}  // namespace pinion
