#include "backend/runtime/driver.h"

#include <dlfcn.h>
#include <pinion/pool.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <filesystem>
#include <initializer_list>
#include <set>
#include <string_view>
#include <utility>

namespace pinion {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kBuiltInPrefix = "libpinion_driver_";

// Built-in drivers are in `../lib`, relative to the folder of the binary that contains this code.
fs::path find_built_in_folder() {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&find_built_in_folder), &info);
  // For a program, dladdr gives argv[0], which need not be a path.
  const fs::path binary = info.dli_fname;
  const bool is_library = binary.filename().string().find(".so") != std::string::npos;
  std::error_code ignored;
  const fs::path file = fs::canonical(is_library ? binary : "/proc/self/exe", ignored);
  return file.parent_path().parent_path() / "lib";
}

const fs::path& built_in_folder() {
  static const fs::path folder = find_built_in_folder();
  return folder;
}

// Resolved at load time: the library's path may be relative, and the working directory may change.
[[maybe_unused]] const fs::path& folder_at_load = built_in_folder();

std::string built_in_names() {
  std::set<std::string> names;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(built_in_folder(), ignored)) {
    if (const std::string stem = entry.path().stem(); stem.starts_with(kBuiltInPrefix)) {
      names.insert(stem.substr(kBuiltInPrefix.size()));
    }
  }
  std::string list;
  for (const std::string& name : names) {
    list += (list.empty() ? "'" : ", '") + name + "'";
  }
  return list.empty() ? "none" : list;
}

fs::path built_in_path(const std::string& name) {
  return built_in_folder() / (std::string(kBuiltInPrefix) + name + ".so");
}

fs::path locate(const std::string& name_or_path) {
  if (name_or_path.find_first_of("/.") != std::string::npos) {
    return fs::absolute(name_or_path);
  }
  fs::path path = built_in_path(name_or_path);
  if (!fs::exists(path)) {
    throw DriverError(PINION_INVALID_ARGUMENT,
                      "there is no built-in driver named '" + name_or_path + "'. This build has " +
                          built_in_names() +
                          ". A driver is built where its toolkit is found; for one of your own, "
                          "give the path of its library, or in Python install its package");
  }
  return path;
}

using Slots = std::initializer_list<std::pair<const char*, bool>>;

std::string missing_names(Slots slots) {
  std::string names;
  for (const auto& [name, present] : slots) {
    if (!present) {
      names += (names.empty() ? "" : ", ") + std::string(name);
    }
  }
  return names;
}

// Fields missing from an older, shorter struct are zero. A missing extension is all zeros.
template <class Extension>
Extension read_extension(const PinionDriver& api, const char* name) {
  Extension copy{};
  if (const auto* own = static_cast<const Extension*>(api.get_extension(name))) {
    std::memcpy(&copy, own, std::min(own->struct_size, sizeof(copy)));
  }
  return copy;
}

[[noreturn]] void reject(const std::string& origin, const std::string& reason) {
  throw DriverError(PINION_UNSUPPORTED, "cannot use the driver " + origin + ": " + reason);
}

}  // namespace

Driver Driver::load(const std::string& name_or_path) {
  const std::string path = locate(name_or_path);
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    reject(path, dlerror());  // NOLINT(concurrency-mt-unsafe): it is per thread on Linux.
  }
  void* entry = dlsym(library, "pinion_driver");
  if (entry == nullptr) {
    reject(path, "it does not export pinion_driver(), so it is not a Pinion driver");
  }
  return {reinterpret_cast<decltype(&pinion_driver)>(entry)(), path};
}

bool Driver::is_built_in(const std::string& name) {
  return fs::exists(built_in_path(name));
}

Driver::Driver(const PinionDriver* table, const std::string& origin) : table_(table) {
  if (table == nullptr || table->struct_size < offsetof(PinionDriver, name)) {
    reject(origin, "pinion_driver() must return a table with struct_size set to its size");
  }
  if (table->abi_major != PINION_ABI_MAJOR) {
    reject(origin, "it was built for driver interface version " + std::to_string(table->abi_major) +
                       "." + std::to_string(table->abi_minor) + ", and this Pinion needs " +
                       std::to_string(PINION_ABI_MAJOR) +
                       ".x. Rebuild it against this release's pinion/driver.h");
  }
  std::memcpy(&api_, table, std::min(table->struct_size, sizeof(api_)));

#define PINION_SLOT(field)        \
  {                               \
    #field, api_.field != nullptr \
  }
  const Slots required{
      PINION_SLOT(name),       PINION_SLOT(open),         PINION_SLOT(describe_device),
      PINION_SLOT(allocate),   PINION_SLOT(deallocate),   PINION_SLOT(copy),
      PINION_SLOT(last_error), PINION_SLOT(get_extension)};
  const Slots asynchronous{PINION_SLOT(stream_create),     PINION_SLOT(stream_destroy),
                           PINION_SLOT(stream_query),      PINION_SLOT(stream_synchronize),
                           PINION_SLOT(stream_wait_event), PINION_SLOT(event_create),
                           PINION_SLOT(event_destroy),     PINION_SLOT(event_record),
                           PINION_SLOT(event_query),       PINION_SLOT(event_synchronize)};
#undef PINION_SLOT
  if (const std::string missing = missing_names(required); !missing.empty()) {
    reject(origin, "it lacks the required " + missing);
  }
  if (const std::string missing = missing_names(asynchronous);
      !missing.empty() &&
      std::ranges::any_of(asynchronous, [](auto slot) { return slot.second; })) {
    reject(origin, "stream and event functions are all or none, and it lacks " + missing);
  }
  if ((api_.register_host == nullptr) != (api_.unregister_host == nullptr)) {
    reject(origin, "it must have both register_host and unregister_host, or neither");
  }
}

void Driver::read_extensions() {
  const auto hash = read_extension<PinionHashExtension>(api_, PINION_HASH_EXTENSION);
  hash_ = hash.layout_version == PINION_HASH_LAYOUT_VERSION ? std::optional(hash) : std::nullopt;
  embedding_ = read_extension<PinionEmbeddingExtension>(api_, PINION_EMBEDDING_EXTENSION);
  const auto listed = read_extension<PinionOperatorExtension>(api_, PINION_OPERATOR_EXTENSION);
  operators_ = {listed.operators, listed.operators != nullptr ? listed.count : 0};
  const auto cuda = read_extension<PinionCudaExtension>(api_, PINION_CUDA_EXTENSION);
  cuda_ = cuda.borrow_stream != nullptr ? std::optional(cuda) : std::nullopt;
}

PinionDeviceInfo Driver::describe(int32_t device) const {
  PinionDeviceInfo info{};
  info.struct_size = sizeof(info);
  check(api_.describe_device(device, &info), "describe_device");
  return info;
}

void Driver::fail(PinionStatus status, const char* call) const {
  const char* reason = api_.last_error();
  std::string message = "driver '" + std::string(api_.name) + "': " + call +
                        " failed: " + (reason != nullptr ? reason : "no reason given");
  if (status == PINION_OUT_OF_MEMORY) {
    throw OutOfMemory(message);
  }
  if (status == PINION_DEVICE_LOST) {
    message += ". The device is lost; restart the process";
  }
  throw DriverError(status, message);
}

}  // namespace pinion
