// The driver under test, and what every group of rules needs to work with it.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "backend/runtime/runtime.h"
#include "backend/runtime/stream.h"

namespace pinion::conformance {

using Bytes = std::vector<uint8_t>;

inline constexpr size_t kMiB = size_t{1} << 20U;
inline constexpr uint64_t k32Bits = uint64_t{1} << 32U;

void open_subject(const Options& options, bool exhaustive);
void close_subject();
const Options& options();
bool exhaustive();
Runtime& runtime();
const Driver& driver();
const PinionDriver& api();

// The last device, so that a driver which ignores its device argument shows.
int32_t device();
const Stream& default_stream();
// Its handle is NULL.
const Stream& no_stream();

// What a failed check appends to its message.
std::string rule(const std::string& text);

// Ends the test as skipped, from any depth of calls.
void skip_unless(bool condition, const std::string& reason);

// Throws the error again, with the rule that it breaks.
[[noreturn]] void reject(const DriverError& error, const std::string& function);

// Whether an optional function did its work, or declined it. Throws if it failed.
bool takes(PinionStatus status, const std::string& function);

Bytes random_bytes(size_t count, uint64_t seed);

// Says where two runs of bytes first differ, instead of printing them.
testing::AssertionResult same(const Bytes& actual, const Bytes& expected);

// Blocking copies to and from device or pinned memory.
void write_to(PinionMemoryKind kind, void* to, const void* from, size_t bytes,
              int32_t on = device());
Bytes read_from(PinionMemoryKind kind, const void* from, size_t bytes, int32_t on = device());

struct WhereMemoryAllows {};

// One allocation, straight from the driver.
class Buffer {
 public:
  Buffer(PinionMemoryKind kind, size_t size, int32_t on = device());
  // Device memory. Skips the test if there is not that much.
  Buffer(WhereMemoryAllows /*tag*/, size_t size);
  template <class T>
  Buffer(PinionMemoryKind kind, const std::vector<T>& contents, int32_t on = device())
      : Buffer(kind, contents.size() * sizeof(T), on) {
    write_to(kind_, address_, contents.data(), size_, device_);
  }
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  template <class T = uint8_t>
  [[nodiscard]] T* at(size_t index = 0) const {
    return static_cast<T*>(address_) + index;
  }
  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] Bytes read() const { return read_from(kind_, address_, size_, device_); }

 private:
  PinionMemoryKind kind_;
  int32_t device_;
  size_t size_;
  void* address_ = nullptr;
};

// Keeps a stream busy for some milliseconds, so that work which does not wait for it shows.
class Ballast {
 public:
  void load(const Stream& stream) const;

 private:
  Buffer from_{PINION_MEMORY_DEVICE, 8 * kMiB};
  Buffer to_{PINION_MEMORY_DEVICE, 8 * kMiB};
};

// Waits for a stream in every way that there is, as any one of them may be broken.
void finish(const Stream& stream);

template <class T>
Bytes as_bytes(const std::vector<T>& values) {
  const auto* first = reinterpret_cast<const uint8_t*>(values.data());
  return {first, first + (values.size() * sizeof(T))};
}

inline std::string kind_name(const testing::TestParamInfo<PinionMemoryKind>& info) {
  return info.param == PINION_MEMORY_DEVICE ? "device" : "pinned";
}

}  // namespace pinion::conformance
