// The C API's registration and pinned memory.
#include <ATen/ops/from_blob.h>
#include <pinion/pinning.h>
#include <pinion/register.h>

#include <charconv>
#include <limits>
#include <string>
#include <string_view>

#include "backend/torch/pinned_allocator.h"
#include "ops/c_api/calls.h"
#include "ops/memory/pinning.h"

struct PinionPinned {
  at::Tensor owner;
};

namespace {

using pinion::c_api::guarded;
using pinion::c_api::required;

template <class Number>
Number parse_count(std::string_view option, std::string_view text) {
  Number number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  TORCH_CHECK_VALUE(error == std::errc() && end == text.end() && number >= 0, "register: ", option,
                    " must be an integer from 0 to ", std::numeric_limits<Number>::max(), ", not '",
                    text, "'");
  return number;
}

void set_option(pinion::Options& options, const std::string& option, const std::string& value) {
  if (option == "devices") {
    options.devices = parse_count<int32_t>(option, value);
  } else if (option == "device_memory_limit") {
    options.device_memory_limit = parse_count<int64_t>(option, value);
  } else if (option == "pinned_memory_limit") {
    options.pinned_memory_limit = parse_count<int64_t>(option, value);
  } else if (option == "strict_lock") {
    TORCH_CHECK_VALUE(value == "true" || value == "false",
                      "register: strict_lock must be 'true' or 'false', not '", value, "'");
    options.strict_lock = value == "true";
  } else {
    options.driver_options[option] = value;
  }
}

int64_t checked_size(size_t bytes) {
  TORCH_CHECK_VALUE(bytes <= INT64_MAX, bytes, " bytes are more than an address space holds");
  return static_cast<int64_t>(bytes);
}

}  // namespace

PinionStatus pinion_register(const char* driver, const PinionOption* options, size_t option_count) {
  return guarded([&] {
    pinion::Options parsed;
    std::optional<std::string> name;
    if (driver != nullptr) {
      parsed.driver = driver;
    }
    for (size_t i = 0; i < option_count; ++i) {
      const std::string option = required(required(options, "options")[i].name, "options[].name");
      const std::string value = required(options[i].value, "options[].value");
      if (option == "name") {
        name = value;
      } else {
        set_option(parsed, option, value);
      }
    }
    pinion::register_backend(parsed, name);
  });
}

PinionStatus pinion_pinned_allocate(size_t bytes, void** address, PinionPinned** pinned) {
  return guarded([&] {
    required(address, "address");
    required(pinned, "pinned");
    *pinned = new PinionPinned{pinion::pinned_empty({checked_size(bytes)}, at::kByte)};
    *address = (*pinned)->owner.storage().mutable_data();
  });
}

PinionStatus pinion_pinned_register(void* address, size_t bytes, PinionPinned** pinned) {
  return guarded([&] {
    required(pinned, "pinned");
    TORCH_CHECK_VALUE(bytes > 0, "an empty range cannot be pinned");
    const at::Tensor range =
        at::from_blob(required(address, "address"), {checked_size(bytes)}, at::kByte);
    *pinned = new PinionPinned{pinion::hold_pinned(range.storage())};
  });
}

void pinion_pinned_free(PinionPinned* pinned) {
  delete pinned;
}

int32_t pinion_is_pinned(const void* address) {
  return pinion::is_pinned_address(address) ? 1 : 0;
}
