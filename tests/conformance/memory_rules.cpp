// Opening a driver, and the memory that it gives.
#include <algorithm>
#include <array>
#include <cstring>
#include <list>
#include <map>
#include <memory>
#include <thread>

#include "tests/conformance/subject.h"

namespace pinion::conformance {
namespace {

TEST(Opening, DevicesAreDescribed) {
  for (const auto& described : runtime().devices()) {
    EXPECT_FALSE(described->name().empty()) << rule("describe_device names the device");
  }
  EXPECT_EQ(api().get_extension("no such extension"), nullptr)
      << rule("get_extension gives NULL for a name that it does not know");
}

TEST(Opening, AnUnknownOptionIsRefused) {
  Options unknown = options();
  unknown.driver_options["no_such_option"] = "1";
  PinionStatus status = PINION_OK;
  try {
    const Runtime second(driver(), unknown);
  } catch (const DriverError& error) {
    status = error.status();
  }
  EXPECT_EQ(status, PINION_INVALID_ARGUMENT)
      << rule("open refuses an option that it does not know");
}

TEST(Opening, AddressableMemoryIsWhatCopiesSee) {
  if (!runtime().device(device()).cpu_addressable()) {
    GTEST_SKIP() << "the CPU cannot address this device's memory";
  }
  const Bytes contents = random_bytes(5000, 1);
  const Buffer buffer(PINION_MEMORY_DEVICE, contents.size());
  std::memcpy(buffer.at(), contents.data(), contents.size());
  EXPECT_TRUE(same(buffer.read(), contents))
      << rule("the CPU and copy see the same bytes in addressable memory");
}

class Memory : public testing::TestWithParam<PinionMemoryKind> {
 protected:
  static constexpr std::array<size_t, 9> kSizes{1,    255,   256,      257,           4096,
                                                4097, 70000, 2 * kMiB, (3 * kMiB) + 1};
};

TEST_P(Memory, IsAligned) {
  for (const size_t size : kSizes) {
    EXPECT_EQ(reinterpret_cast<uintptr_t>(Buffer(GetParam(), size).at()) % PINION_ALIGNMENT, 0U)
        << rule("every allocation is aligned to PINION_ALIGNMENT");
  }
}

TEST_P(Memory, DoesNotOverlapEvenAcrossDevices) {
  std::list<Buffer> buffers;
  std::multimap<const uint8_t*, size_t> ranges;
  for (int32_t on = 0; on < runtime().device_count(); ++on) {
    for (const size_t size : kSizes) {
      ranges.emplace(buffers.emplace_back(GetParam(), size, on).at(), size);
      ranges.emplace(buffers.emplace_back(GetParam(), size, on).at(), size);
    }
  }
  const auto runs_into = [](const auto& a, const auto& b) { return a.first + a.second > b.first; };
  EXPECT_TRUE(std::ranges::adjacent_find(ranges, runs_into) == ranges.end())
      << rule("live allocations do not overlap");
}

TEST_P(Memory, KeepsItsContentsUntilItIsFreed) {
  std::list<Buffer> buffers;
  for (const size_t size : kSizes) {
    buffers.emplace_back(GetParam(), random_bytes(size, size));
  }
  for (; !buffers.empty(); buffers.pop_front()) {
    EXPECT_TRUE(
        same(buffers.front().read(), random_bytes(buffers.front().size(), buffers.front().size())))
        << rule("freeing an allocation leaves the others as they were");
  }
}

TEST_P(Memory, OfAnImpossibleSizeIsOutOfMemory) {
  for (const size_t size : {size_t{1} << 60U, SIZE_MAX - 100, SIZE_MAX}) {
    void* address = nullptr;
    uint32_t flags = 0;
    const PinionStatus status = api().allocate(device(), GetParam(), size, &address, &flags);
    ASSERT_EQ(status, PINION_OUT_OF_MEMORY)
        << rule("a size that cannot be met is PINION_OUT_OF_MEMORY");
    const char* message = api().last_error();
    EXPECT_TRUE(message != nullptr && *message != '\0') << rule("a failed call leaves a message");
  }
  const Bytes contents = random_bytes(100, 0);
  EXPECT_TRUE(same(Buffer(GetParam(), contents).read(), contents))
      << rule("a driver stays usable after running out of memory");
}

TEST_P(Memory, MovesBetweenThreads) {
  std::array<std::unique_ptr<Buffer>, 4> handed_over;
  const auto on_each_thread = [&](const auto& work) {
    std::vector<std::jthread> threads;
    threads.reserve(handed_over.size());
    for (size_t index = 0; index < handed_over.size(); ++index) {
      threads.emplace_back(
          [&, index] { EXPECT_NO_THROW(work(index)) << rule("any thread may call a driver"); });
    }
  };
  for (size_t round = 0; round < 20; ++round) {
    on_each_thread([&](size_t index) {
      handed_over[index] = std::make_unique<Buffer>(GetParam(), random_bytes(9000, round + index));
    });
    on_each_thread([&](size_t index) {
      EXPECT_TRUE(same(handed_over[index]->read(), random_bytes(9000, round + index)))
          << rule("memory from one thread can be used on another");
      handed_over[index].reset();
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Kinds, Memory, testing::Values(PINION_MEMORY_DEVICE, PINION_MEMORY_PINNED),
                         kind_name);

}  // namespace
}  // namespace pinion::conformance
