// Opening a driver, what it says of itself, and its error messages.
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <thread>

#include "tests/conformance/subject.h"

namespace pinion::conformance {
namespace {

PinionStatus open_with_an_unknown_option() {
  Options unknown = options();
  unknown.driver_options["no_such_option"] = "1";
  try {
    const Runtime second(driver(), unknown);
  } catch (const DriverError& error) {
    return error.status();
  }
  return PINION_OK;
}

// The kernel reads the byte, and reports a fault where this process would die of it.
bool is_readable(const void* address) {
  std::array<int, 2> ends{};
  skip_unless(pipe(ends.data()) == 0, "no pipe could be made");
  const bool readable = write(ends[1], address, 1) == 1;
  close(ends[0]);
  close(ends[1]);
  return readable;
}

TEST(Opening, DevicesAreDescribed) {
  constexpr uint32_t kFlags =
      PINION_DEVICE_CPU_ADDRESSABLE + PINION_DEVICE_REGISTERS_BYTES + PINION_DEVICE_HAS_NUMA_NODE;
  for (int32_t on = 0; on < runtime().device_count(); ++on) {
    PinionDeviceInfo info{};
    info.struct_size = sizeof(info);
    driver().check(api().describe_device(on, &info), "describe_device");
    const size_t length = strnlen(info.name, sizeof(info.name));
    EXPECT_TRUE(length > 0 && length < sizeof(info.name))
        << rule("describe_device names the device, in a string that ends");
    EXPECT_TRUE(api().abi_minor > PINION_ABI_MINOR || (info.flags & ~kFlags) == 0)
        << rule("describe_device sets only known flags");
    EXPECT_TRUE((info.flags & PINION_DEVICE_HAS_NUMA_NODE) == 0 || info.numa_node >= 0)
        << rule("describe_device reports a NUMA node only if there is one");
    const Buffer fits(PINION_MEMORY_DEVICE, 8 * kMiB, on);
    EXPECT_TRUE(info.total_bytes == 0 || info.total_bytes >= fits.size())
        << rule("describe_device gives the size of memory in bytes");
  }
}

TEST(Opening, AnUnknownExtensionIsNull) {
  for (const char* name : {"no such extension", "", "pinion.", PINION_HASH_EXTENSION ".other"}) {
    EXPECT_EQ(api().get_extension(name), nullptr)
        << rule("get_extension gives NULL for a name that it does not know");
  }
}

TEST(Opening, AnUnknownOptionIsRefused) {
  EXPECT_EQ(open_with_an_unknown_option(), PINION_INVALID_ARGUMENT)
      << rule("open refuses an option that it does not know");
}

TEST(Opening, CanStartOver) {
  close_subject();
  try {
    open_subject(Options(options()), exhaustive());
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what() << "\n" << rule("open may be called again");
    std::cout.flush();
    std::_Exit(1);  // the other tests would have no driver
  }
}

TEST(Opening, EachThreadHasItsOwnLastError) {
  void* address = nullptr;
  uint32_t flags = 0;
  skip_unless(
      api().allocate(device(), PINION_MEMORY_DEVICE, SIZE_MAX, &address, &flags) != PINION_OK,
      "no call could be made to fail");
  const char* message = api().last_error();
  ASSERT_TRUE(message != nullptr && *message != '\0') << rule("a failed call leaves a message");
  const std::string own = message;
  std::thread(open_with_an_unknown_option).join();
  EXPECT_EQ(api().last_error(), own) << rule("last_error is the calling thread's own");
}

TEST(Opening, AddressableMemoryIsWhatCopiesSee) {
  skip_unless(runtime().device(device()).cpu_addressable(),
              "the CPU cannot address this device's memory");
  const std::string broken = rule("the CPU and copy see the same bytes in addressable memory");
  const Bytes contents = random_bytes(5000, 1);
  const Buffer buffer(PINION_MEMORY_DEVICE, Bytes(contents.size()));
  ASSERT_TRUE(is_readable(buffer.at())) << broken;
  std::memcpy(buffer.at(), contents.data(), contents.size());
  EXPECT_TRUE(same(buffer.read(), contents)) << broken;
}

}  // namespace
}  // namespace pinion::conformance
