#include "backend/runtime/runtime.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "backend/runtime/pinned_space.h"
#include "tests/cpp/expect_error.h"

namespace pinion {
namespace {

constexpr size_t kBytes = size_t{8} << 20U;

const PinionDriver& host_api() {
  static const Driver driver = Driver::load("host");
  return driver.api();
}

void expect_ordered_round_trips(Runtime& runtime) {
  PinnedSpace pinned(runtime.driver());
  Device& device = runtime.device(0);
  const Stream& upload = device.stream(device.next_side_stream());
  const Stream& download = device.stream(device.next_side_stream());
  auto* in = static_cast<char*>(pinned.allocate(kBytes));
  auto* out = static_cast<char*>(pinned.allocate(kBytes));
  void* memory = device.pool().allocate(kBytes, &upload);
  for (char value = 1; value < 6; ++value) {
    std::memset(in, value, kBytes);
    upload.copy(PINION_COPY_TO_DEVICE, memory, in, kBytes);
    {
      Event uploaded(runtime.driver(), 0);
      uploaded.record(upload);
      download.wait(uploaded);
    }
    // The last bytes alone, which an unordered copy would read long before they arrive.
    download.copy(PINION_COPY_TO_HOST, out, static_cast<char*>(memory) + kBytes - 64, 64);
    download.synchronize();
    EXPECT_TRUE(upload.idle());
    EXPECT_EQ(std::count(out, out + 64, value), 64);
  }
  pinned.pool().deallocate(in);
  pinned.pool().deallocate(out);
  device.pool().deallocate(memory);
}

TEST(Runtime, AnEventOrdersTwoStreamsEvenAfterItIsDestroyed) {
  Runtime runtime(Driver::load("host"), {});
  expect_ordered_round_trips(runtime);
}

TEST(Runtime, ADriverWithoutStreamsIsSynchronous) {
  PinionDriver table = host_api();
  table.struct_size = offsetof(PinionDriver, stream_create);
  Runtime runtime(Driver(&table, "test"), {});
  expect_ordered_round_trips(runtime);
  const Event event(runtime.driver(), 0, /*timed=*/true);
  EXPECT_TRUE(
      fails_with<DriverError>("cannot time", [&] { return event.milliseconds_until(event); }));
}

TEST(Runtime, ChecksItsOptions) {
  const auto open = [](const Options& options) {
    return Runtime(Driver::load("host"), options).device_count();
  };
  EXPECT_EQ(open({.devices = 3}), 3);
  EXPECT_TRUE(fails_with<std::invalid_argument>("from 1 to 16", [&] { open({.devices = 0}); }));
  EXPECT_TRUE(fails_with<DriverError>("unknown option 'colour'",
                                      [&] { open({.driver_options = {{"colour", "red"}}}); }));
}

TEST(Runtime, ALostDeviceIsNotTakenForOutOfMemory) {
  PinionDriver table = host_api();
  table.allocate = [](int32_t, PinionMemoryKind, size_t, void**, uint32_t*) -> PinionStatus {
    return PINION_DEVICE_LOST;
  };
  table.last_error = [] { return "unplugged"; };
  Runtime runtime(Driver(&table, "test"), {});
  EXPECT_TRUE(fails_with<DriverError>("allocate failed: unplugged. The device is lost",
                                      [&] { runtime.device(0).pool().allocate(1); }));
}

}  // namespace
}  // namespace pinion
