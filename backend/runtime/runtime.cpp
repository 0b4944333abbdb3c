#include "backend/runtime/runtime.h"

#include <algorithm>
#include <stdexcept>
#include <string>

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

Runtime::Runtime(const Driver& driver, const Options& options, const PinionThreads& threads)
    : driver_(driver), threads_(threads) {
  const int32_t count = open(driver_, options, threads);
  for (int32_t index = 0; index < count; ++index) {
    devices_.push_back(std::make_unique<Device>(
        driver_, index, options.device_memory_limit.value_or(Pool::kNoLimit)));
  }
  driver_.read_extensions();
}

Device& Runtime::device(int32_t index) {
  if (index < 0 || index >= device_count()) {
    throw std::invalid_argument("Pinion has no device " + std::to_string(index) + ": " +
                                std::to_string(device_count()) +
                                " device(s) are registered, numbered from 0");
  }
  return *devices_[index];
}

}  // namespace pinion
