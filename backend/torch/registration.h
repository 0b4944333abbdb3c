// Makes Pinion PyTorch's PrivateUse1 backend.
#pragma once

#include <pinion/options.h>

#include <optional>
#include <string>
#include <vector>

#include "backend/runtime/internal_api.h"

namespace pinion {

class Driver;

// Loads the driver, names the device, and installs the allocators, guard, generators and hooks.
// Does nothing if that was already done with the same arguments. If it throws, nothing has changed.
// `check` sees the opened driver first, and may refuse it by throwing.
void install_backend(const Options& options, const std::optional<std::string>& name,
                     void (*check)(const Driver&));

// The name that install_backend() would give the device. Throws if it cannot have `requested`.
PINION_INTERNAL std::string choose_device_name(const std::optional<std::string>& requested);

// The names of a driver's devices. It registers nothing.
PINION_INTERNAL std::vector<std::string> driver_devices(const std::string& name_or_path);

}  // namespace pinion
