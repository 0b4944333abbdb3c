// The `sim` driver with at most one planted fault. It is not installed.
#include <array>
#include <cstdlib>
#include <iterator>
#include <mutex>
#include <string_view>
#include <utility>

#include "backend/runtime/driver.h"
#include "tests/conformance/faults/tools.h"

namespace pinion::faults {
namespace {

std::mutex allocations_mutex;  // guards `allocations`
std::map<const std::byte*, size_t> allocations;
std::vector<std::function<void()>> work_put_off;

const PinionDriver& sim() {
  static const Driver kDriver = Driver::load("sim");
  return kDriver.api();
}

const Tables& planted() {
  static const Tables kTables = [] {
    Tables tables = sound();
    // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets it once a program runs.
    const char* name = std::getenv(kFaultVariable);
    for (const Fault& fault : all_faults()) {
      if (name != nullptr && fault.name == name) {
        fault.plant(tables);
      }
    }
    return tables;
  }();
  return kTables;
}

PinionStatus allocate_noted(int32_t device, PinionMemoryKind kind, size_t bytes, void** address,
                            uint32_t* flags) {
  const PinionStatus status = sim().allocate(device, kind, bytes, address, flags);
  if (status == PINION_OK && kind == PINION_MEMORY_DEVICE) {
    const std::scoped_lock lock(allocations_mutex);
    allocations[static_cast<std::byte*>(*address)] = bytes;
  }
  return status;
}

PinionStatus deallocate_noted(int32_t device, PinionMemoryKind kind, size_t bytes, void* address) {
  const std::scoped_lock lock(allocations_mutex);
  allocations.erase(static_cast<std::byte*>(address));
  return sim().deallocate(device, kind, bytes, address);
}

const void* planted_extension(const char* name) {
  const std::map<std::string_view, const void*> extensions{
      {PINION_HASH_EXTENSION, &planted().hash},
      {PINION_EMBEDDING_EXTENSION, &planted().embedding},
      {PINION_OPERATOR_EXTENSION, &planted().operators}};
  return extensions.contains(name) ? extensions.at(name) : nullptr;
}

PinionStatus decline_operator(int32_t /*device*/, PinionStream* /*stream*/,
                              const PinionCall* /*call*/) {
  return PINION_UNSUPPORTED;
}

constexpr std::array<PinionOperator, 2> kOperators{
    {{"aten::neg", PINION_TYPE_BIT(PINION_TYPE_FLOAT32), 0, decline_operator, nullptr},
     {"aten::add.Tensor", PINION_TYPE_BIT(PINION_TYPE_FLOAT64),
      PINION_OPERATOR_STRIDED | PINION_OPERATOR_NUMBERS, decline_operator, nullptr}}};

}  // namespace

const Tables& sound() {
  static const Tables kTables = [] {
    Tables tables{
        sim(),
        *static_cast<const PinionHashExtension*>(sim().get_extension(PINION_HASH_EXTENSION)),
        *static_cast<const PinionEmbeddingExtension*>(
            sim().get_extension(PINION_EMBEDDING_EXTENSION)),
        {sizeof(PinionOperatorExtension), kOperators.data(), kOperators.size()}};
    tables.driver.name = "broken";
    tables.driver.allocate = allocate_noted;
    tables.driver.deallocate = deallocate_noted;
    tables.driver.get_extension = planted_extension;
    tables.driver.copy_strided = [](int32_t device, PinionStream* stream,
                                    const PinionStridedCopy* copy) {
      return copy->to.type == PINION_TYPE_BYTES
                 ? sim().copy_strided(device, stream, copy)
                 : copy_by_casts({device, stream}, *copy, cast_soundly);
    };
    return tables;
  }();
  return kTables;
}

const Faults& all_faults() {
  static const Faults kFaults = [] {
    Faults faults;
    for (const auto add_some :
         {add_opening_faults, add_memory_faults, add_stream_faults, add_move_faults,
          add_strided_faults, add_cast_faults, add_hash_faults, add_lookup_faults,
          add_embedding_faults, add_batch_faults}) {
      add_some(faults);
    }
    return faults;
  }();
  return kFaults;
}

std::map<const std::byte*, size_t> live_allocations() {
  const std::scoped_lock lock(allocations_mutex);
  return allocations;
}

void* with_short_offset(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  for (const auto& [start, size] : live_allocations()) {
    if (byte >= start && byte < start + size) {
      return const_cast<std::byte*>(start) + static_cast<uint32_t>(byte - start);
    }
  }
  return const_cast<void*>(address);
}

void put_off(std::function<void()> work) {
  work_put_off.push_back(std::move(work));
}

void catch_up() {
  for (const auto& work : std::exchange(work_put_off, {})) {
    work();
  }
}

void catch_up_in_copy(Tables& tables) {
  tables.driver.copy = [](auto... arguments) { return catch_up(), base().copy(arguments...); };
}

void catch_up_in_synchronize(Tables& tables) {
  tables.driver.stream_synchronize = [](auto... arguments) {
    return catch_up(), base().stream_synchronize(arguments...);
  };
}

void Place::download(void* to, const void* from, size_t bytes) const {
  if (stream != nullptr) {
    base().stream_synchronize(device, stream);
  }
  base().copy(device, nullptr, PINION_COPY_TO_HOST, to, from, bytes);
}

void Place::upload(const void* to, const void* from, size_t bytes) const {
  if (stream != nullptr) {
    base().stream_synchronize(device, stream);
  }
  base().copy(device, nullptr, PINION_COPY_TO_DEVICE, const_cast<void*>(to), from, bytes);
}

void* Place::spare(size_t bytes) const {
  void* address = nullptr;
  uint32_t flags = 0;
  base().allocate(device, PINION_MEMORY_DEVICE, bytes + 1, &address, &flags);
  return address;
}

}  // namespace pinion::faults

const PinionDriver* pinion_driver() {
  return &pinion::faults::planted().driver;
}
