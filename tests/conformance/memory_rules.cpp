// The memory that a driver gives.
#include <algorithm>
#include <array>
#include <list>
#include <map>
#include <memory>
#include <thread>

#include "tests/conformance/subject.h"

namespace pinion::conformance {
namespace {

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

TEST_P(Memory, HasOnlyFlagsOfItsKind) {
  void* address = nullptr;
  uint32_t flags = 0;
  driver().check(api().allocate(device(), GetParam(), 1000, &address, &flags), "allocate");
  const uint32_t known =
      GetParam() == PINION_MEMORY_PINNED ? uint32_t{PINION_ALLOCATION_UNLOCKED} : 0;
  EXPECT_TRUE(api().abi_minor > PINION_ABI_MINOR || (flags & ~known) == 0)
      << rule("allocate reports only flags of the memory's kind");
  EXPECT_EQ(api().deallocate(device(), GetParam(), 1000, address), PINION_OK)
      << rule("deallocate accepts what allocate gave, on any thread");
}

TEST_P(Memory, CanBeCopiedToItsLastByte) {
  const bool pinned = GetParam() == PINION_MEMORY_PINNED;
  for (int32_t on = 0; on < runtime().device_count(); ++on) {
    for (const size_t size : {size_t{257}, size_t{70001}}) {
      // Pinned memory serves every device, whichever allocated it.
      const Buffer buffer(GetParam(), size, pinned ? device() : on);
      const Buffer other(PINION_MEMORY_DEVICE, size, on);
      const Stream stream(driver(), on);
      EXPECT_NO_THROW(stream.copy(pinned ? PINION_COPY_TO_HOST : PINION_COPY_ON_DEVICE, buffer.at(),
                                  other.at(), size))
          << rule("an allocation has the size, the kind and the device that were asked for");
      finish(stream);
    }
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

TEST(Large, AllocationsDoNotOverlap) {
  constexpr size_t kSize = k32Bits + kMiB;
  const Buffer first(WhereMemoryAllows{}, kSize);
  const Buffer second(PINION_MEMORY_DEVICE, kMiB);
  const Buffer third(WhereMemoryAllows{}, kSize);
  for (const Buffer* large : {&first, &third}) {
    for (const Buffer* other : {&first, &second, &third}) {
      EXPECT_TRUE(other == large || other->at() < large->at() || other->at() >= large->at(kSize))
          << rule("allocations of more than 4 GiB do not overlap others");
    }
  }
}

TEST(Large, FreedMemoryCanBeAllocatedAgain) {
  const uint64_t total = driver().describe(device()).total_bytes;
  skip_unless(total > 0, "the size of the device's memory is unknown");
  const size_t size = std::min(total / 8, k32Bits / 4);
  (void)Buffer(WhereMemoryAllows{}, size);
  for (uint64_t freed = size; freed <= total; freed += size) {
    ASSERT_NO_THROW((void)Buffer(PINION_MEMORY_DEVICE, size))
        << rule("deallocate gives memory back");
  }
}

}  // namespace
}  // namespace pinion::conformance
