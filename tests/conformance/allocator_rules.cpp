// Pinion's device and pinned allocators, over the driver under test.
#include <algorithm>
#include <random>
#include <thread>

#include "backend/runtime/driver_memory.h"
#include "backend/runtime/pinned_space.h"
#include "tests/conformance/subject.h"

namespace pinion::conformance {
namespace {

constexpr size_t kLimit = 32 * kMiB;

class Pools : public testing::TestWithParam<PinionMemoryKind> {
 protected:
  struct Filled {
    void* address;
    size_t size;
    uint64_t seed;
  };

  void TearDown() override {
    finish(stream);
    pool.trim();
    EXPECT_EQ(pool.stats().reserved_bytes.current, 0U) << rule("a trim returns all idle memory");
  }

  Filled make(size_t size, uint64_t seed) {
    void* address = pool.allocate(size);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(address) % PINION_ALIGNMENT, 0U)
        << rule("every block is aligned");
    write_to(GetParam(), address, random_bytes(size, seed).data(), size);
    return {.address = address, .size = size, .seed = seed};
  }

  void check_and_free(const Filled& block) {
    EXPECT_TRUE(same(read_from(GetParam(), block.address, block.size),
                     random_bytes(block.size, block.seed)))
        << rule("a block keeps its contents until it is freed");
    EXPECT_TRUE(pool.deallocate(block.address));
  }

  const Stream stream{driver(), device()};
  DriverMemory memory{driver(), device(), GetParam()};
  Pool pool{"the pool", memory, kLimit};
};

TEST_P(Pools, KeepContentsThroughRandomUse) {
  std::mt19937 random(1);
  std::vector<Filled> live;
  for (uint64_t step = 0; step < 400 || !live.empty(); ++step) {
    if (step < 400 && live.size() < 1 + (random() % 8)) {
      live.push_back(make(1 + (random() % (size_t{1} << (random() % 22))), step));
    } else {
      std::swap(live[random() % live.size()], live.back());
      check_and_free(live.back());
      live.pop_back();
    }
  }
}

TEST_P(Pools, GiveZeroBytesAnAddressOfTheirOwn) {
  void* first = pool.allocate(0);
  void* second = pool.allocate(0);
  EXPECT_TRUE(first != nullptr && first != second && pool.owns(first))
      << rule("an empty block has its own address");
  pool.deallocate(first);
  pool.deallocate(second);
}

TEST_P(Pools, KeepToTheirLimit) {
  void* most = pool.allocate(kLimit - kMiB);
  EXPECT_THROW(pool.allocate(2 * kMiB), OutOfMemory) << rule("a pool never exceeds its limit");
  EXPECT_THROW(pool.allocate(SIZE_MAX), OutOfMemory) << rule("a pool never exceeds its limit");
  pool.deallocate(most);
  EXPECT_TRUE(pool.deallocate(pool.allocate(kLimit)))
      << rule("a pool releases idle memory before it fails");
}

TEST_P(Pools, TakeFreesFromOtherThreads) {
  std::vector<std::jthread> threads;
  threads.reserve(16);
  for (uint64_t seed = 0; seed < 16; ++seed) {
    threads.emplace_back([this, block = make(1000 * (seed + 1), seed)] {
      check_and_free(block);
      check_and_free(make(block.size, block.seed + 100));
    });
  }
}

TEST_P(Pools, DoNotReuseABlockThatAStreamStillReads) {
  const bool pinned = GetParam() == PINION_MEMORY_PINNED;
  const Buffer result(PINION_MEMORY_DEVICE, 5000);
  const Ballast ballast;
  const Filled block = make(result.size(), 1);
  ballast.load(stream);
  pool.record_use(static_cast<char*>(block.address) + 100, &stream);
  stream.copy(pinned ? PINION_COPY_TO_DEVICE : PINION_COPY_ON_DEVICE, result.at(), block.address,
              block.size);
  pool.deallocate(block.address);
  check_and_free(make(block.size, 2));
  finish(stream);
  EXPECT_TRUE(same(result.read(), random_bytes(block.size, 1)))
      << rule("a freed block waits for the streams that use it");
}

INSTANTIATE_TEST_SUITE_P(Kinds, Pools, testing::Values(PINION_MEMORY_DEVICE, PINION_MEMORY_PINNED),
                         kind_name);

void expect_pinned_exactly(PinnedSpace& space, const uint8_t* first, size_t size) {
  const std::string broken = rule("the pinned addresses are those of live pinned memory");
  EXPECT_TRUE(space.contains(first) && space.contains(first + (size / 2)) &&
              space.contains(first + size - 1))
      << broken;
  EXPECT_FALSE(space.contains(first + size)) << broken;
}

TEST(PinnedRanges, AreKnownFromBaseToEndUntilFreed) {
  PinnedSpace space(driver());
  auto* block = static_cast<uint8_t*>(space.allocate(1024));
  expect_pinned_exactly(space, block, 1024);
  space.pool().deallocate(block);

  Bytes own(10000);
  PinnedRange& range = space.pin(&own[1], 9000);
  expect_pinned_exactly(space, &own[1], 9000);
  space.unpin(range);
  EXPECT_FALSE(space.contains(block) || space.contains(&own[1]))
      << rule("freed memory is not pinned");
  space.trim();
}

TEST(PinnedRanges, ThatShareAPageCanBeGivenToAStream) {
  if (api().register_host == nullptr) {
    GTEST_SKIP() << "the driver has no register_host";
  }
  const Stream stream(driver(), device());
  PinnedSpace space(driver());
  Bytes own = random_bytes(100000, 1);
  const Buffer result(PINION_MEMORY_DEVICE, 60000);
  PinnedRange& first = space.pin(own.data(), 40000);
  PinnedRange& second = space.pin(&own[40000], 60000);
  space.unpin(first);
  space.record_use(&own[40000], 60000, stream);
  EXPECT_NO_THROW(stream.copy(PINION_COPY_TO_DEVICE, result.at(), &own[40000], 60000))
      << rule("a copy may span adjacent registered ranges");
  space.unpin(second);
  EXPECT_TRUE(same(result.read(), Bytes(own.begin() + 40000, own.end())))
      << rule("registered memory can be copied on a stream");
  EXPECT_NO_THROW(space.trim()) << rule("unregister_host accepts what register_host was given");
}

}  // namespace
}  // namespace pinion::conformance
