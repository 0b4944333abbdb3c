// The `sim` driver: a strict stand-in for an accelerator whose memory the host cannot touch.
#include <pinion/driver.h>

#include <charconv>
#include <cstdio>
#include <cstring>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "backend/drivers/common/pages.h"
#include "backend/drivers/sim/kernels.h"
#include "backend/drivers/sim/machine.h"

namespace pinion::drivers {
namespace {

[[noreturn]] void refuse(const PinionOption& option, const char* expected) {
  throw std::invalid_argument("the option '" + std::string(option.name) + "' must be " + expected +
                              ", not '" + option.value + "'");
}

bool parse_flag(const PinionOption& option) {
  const std::string_view text = option.value;
  if (text != "true" && text != "false") {
    refuse(option, "true or false");
  }
  return text == "true";
}

size_t parse_bytes(const PinionOption& option) {
  const char* end = option.value + std::strlen(option.value);
  size_t bytes = 0;
  if (const auto result = std::from_chars(option.value, end, bytes);
      result.ec != std::errc() || result.ptr != end) {
    refuse(option, "a number of bytes");
  }
  return bytes;
}

PinionStatus open(const PinionConfig* config, int32_t* count) {
  return to_status([&] {
    size_t capacity = size_t{4} << 30U;
    bool optional_functions = true;
    std::optional<bool> embedding;
    bool hash = true;
    for (const PinionOption& option : std::span(config->options, config->option_count)) {
      const std::string name = option.name;
      if (name == "memory") {
        capacity = parse_bytes(option);
      } else if (name == "optional_functions") {
        optional_functions = parse_flag(option);
      } else if (name == "hash_extension") {
        hash = parse_flag(option);
      } else if (name == "embedding_extension") {
        embedding = parse_flag(option);
      } else {
        throw std::invalid_argument("unknown option '" + name +
                                    "'; there are memory, optional_functions, hash_extension and "
                                    "embedding_extension");
      }
    }
    machine().capacity = capacity;
    machine().optional_functions = optional_functions;
    machine().hash_extension = hash;
    machine().embedding_extension = embedding.value_or(optional_functions);
    *count = machine().devices = config->devices > 0 ? config->devices : 2;
  });
}

PinionStatus describe_device(int32_t device, PinionDeviceInfo* info) {
  return Call::run(device, [&] {
    (void)std::snprintf(info->name, sizeof(info->name), "Pinion simulated device %d", device);
    info->total_bytes = machine().capacity;
  });
}

PinionStatus allocate(int32_t device, PinionMemoryKind kind, size_t bytes, void** address,
                      uint32_t* flags) {
  return Call::run(device, [&] {
    if (kind == PINION_MEMORY_DEVICE) {
      *address = machine().memory.allocate(device, bytes, machine().capacity);
      return;
    }
    *address = map_pages(bytes);
    machine().memory.add_pinned(*address, bytes);
    *flags = lock_pages(*address, bytes);
  });
}

PinionStatus deallocate(int32_t device, PinionMemoryKind kind, size_t bytes, void* address) {
  return Call::run(device, [&] {
    if (kind == PINION_MEMORY_DEVICE) {
      machine().memory.deallocate(device, address, bytes);
      return;
    }
    machine().memory.remove_pinned(address, bytes);
    unmap_pages(address, bytes);
  });
}

PinionStatus register_host(int32_t device, void* address, size_t bytes, uint32_t* flags) {
  return Call::run(device, [&] {
    machine().memory.add_pinned(address, bytes);
    *flags = lock_pages(address, bytes);
  });
}

PinionStatus unregister_host(int32_t device, void* address, size_t bytes) {
  return Call::run(device, [&] {
    machine().memory.remove_pinned(address, bytes);
    munlock(address, bytes);
  });
}

PinionStatus copy(int32_t device, PinionStream* stream, PinionCopyKind kind, void* to,
                  const void* from, size_t bytes) {
  return Call::run(device, [&] {
    const auto side = [&](const void* address, bool on_host) {
      if (!on_host) {
        return machine().memory.resolve(device, address, bytes);
      }
      if (stream != nullptr) {
        machine().memory.require_pinned(address, bytes);
      }
      return Bytes(Bytes(), static_cast<std::byte*>(const_cast<void*>(address)));
    };
    if (bytes == 0) {
      throw std::invalid_argument("a copy may not be empty");
    }
    const Bytes target = side(to, kind == PINION_COPY_TO_HOST);
    const Bytes source = side(from, kind == PINION_COPY_TO_DEVICE);
    machine().bytes_to_device += kind == PINION_COPY_TO_DEVICE ? bytes : 0;
    machine().bytes_to_host += kind == PINION_COPY_TO_HOST ? bytes : 0;
    submit(stream, [=] { std::memcpy(target.get(), source.get(), bytes); });
  });
}

const void* get_extension(const char* name) {
  if (std::string_view(name) == PINION_SIM_EXTENSION) {
    return &control_extension();
  }
  if (std::string_view(name) == PINION_EMBEDDING_EXTENSION && machine().embedding_extension) {
    return &embedding_extension();
  }
  return std::string_view(name) == PINION_HASH_EXTENSION && machine().hash_extension
             ? &hash_extension()
             : nullptr;
}

constexpr PinionDriver make_driver() {
  PinionDriver driver = Call::driver_named("sim");
  driver.stream_synchronize = [](int32_t device, PinionStream* stream) {
    return Call::run(device, [&] { ++machine().waits, stream->drain(); });
  };
  driver.event_synchronize = [](int32_t device, PinionEvent* event) {
    return Call::run(device, [&] { ++machine().waits, event->mark().wait(); });
  };
  driver.open = open;
  driver.describe_device = describe_device;
  driver.allocate = allocate;
  driver.deallocate = deallocate;
  driver.copy = copy;
  driver.get_extension = get_extension;
  driver.fill = fill;
  driver.copy_strided = copy_strided;
  driver.gather_rows = gather_rows;
  driver.scatter_rows = scatter_rows;
  driver.register_host = register_host;
  driver.unregister_host = unregister_host;
  return driver;
}

}  // namespace
}  // namespace pinion::drivers

const PinionDriver* pinion_driver() {
  static constexpr PinionDriver kDriver = pinion::drivers::make_driver();
  return &kDriver;
}
