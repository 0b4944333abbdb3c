// What the conformance suite does not ask of the cuda driver, over the stand-in runtime.
#include <gtest/gtest.h>
#include <stand_in.h>
#include <sys/mman.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "backend/drivers/cuda/find.h"
#include "backend/hash/cpu_kernels.h"
#include "backend/runtime/hash_tables.h"
#include "backend/runtime/pinned_space.h"
#include "backend/runtime/runtime.h"
#include "backend/runtime/transfers.h"
#include "tests/cpp/expect_error.h"

namespace pinion {
namespace {

using Words = std::vector<uint64_t>;
using Rows = std::vector<int64_t>;

class CudaDriver : public testing::Test {
 protected:
  void TearDown() override { stand_in::fail_with(cudaSuccess); }

  template <class T>
  T* upload(const std::vector<T>& host) {
    void* address = device.pool().allocate(host.size() * sizeof(T), &stream);
    stream.copy_now(PINION_COPY_TO_DEVICE, address, host.data(), host.size() * sizeof(T));
    return static_cast<T*>(address);
  }

  template <class T>
  std::vector<T> download(const T* address, size_t count) {
    std::vector<T> host(count);
    stream.copy_now(PINION_COPY_TO_HOST, host.data(), address, count * sizeof(T));
    return host;
  }

  // The rows of the queries, on which the CPU and the device must agree.
  Rows find(const hash::Bucket* table, uint64_t buckets, const Words& queries) {
    PinionHashLookup lookup{};
    lookup.table = table;
    lookup.bucket_count = buckets;
    lookup.row_count = hash::kMaxKeys;
    lookup.queries = upload(queries);
    lookup.count = queries.size();
    lookup.rows = upload(Rows(queries.size()));
    look_up(runtime, stream, lookup);
    const Rows on_device = download(lookup.rows, queries.size());
    const auto lines = download(table, 1 + buckets);
    Rows on_cpu(queries.size());
    lookup.table = lines.data();
    lookup.queries = queries.data();
    lookup.rows = on_cpu.data();
    hash::cpu_lookup(lookup, kCallingThread);
    EXPECT_EQ(on_device, on_cpu);
    return on_cpu;
  }

  const Driver driver = Driver::load(CUDA_DRIVER);
  Runtime runtime{driver, {}};
  Device& device = runtime.device(1);
  const Stream& stream = device.stream(Device::kDefaultStream);
};

TEST_F(CudaDriver, SaysWhetherTheGpuOrItsDriverIsMissing) {
  const auto open = [&] { const Runtime other(driver, {}); };
  stand_in::fail_with(cudaErrorInsufficientDriver);
  EXPECT_TRUE(fails_with<DriverError>("no NVIDIA driver", open));
  stand_in::fail_with(cudaErrorNoDevice);
  EXPECT_TRUE(fails_with<DriverError>("no NVIDIA GPU", open));
}

TEST_F(CudaDriver, AStickyErrorIsALostDevice) {
  stand_in::fail_with(cudaErrorIllegalAddress);
  EXPECT_TRUE(fails_with<DriverError>("device is lost", [&] { stream.synchronize(); }));
}

TEST_F(CudaDriver, AnErrorIsNotBlamedOnTheNextKernel) {
  const std::vector<uint8_t> pattern(16, 9);
  uint8_t* memory = upload(std::vector<uint8_t>(3));
  EXPECT_THROW(device.pool().allocate(size_t{1} << 40U, &stream), OutOfMemory);
  fill(stream, memory, 2, FillPattern(pattern));
  EXPECT_EQ(download(memory, 3), std::vector<uint8_t>({9, 9, 0}));
}

TEST_F(CudaDriver, GivingBackAfterMainIsNoError) {
  void* address = nullptr;
  uint32_t flags = 0;
  ASSERT_EQ(driver.api().allocate(1, PINION_MEMORY_DEVICE, 8, &address, &flags), PINION_OK);
  stand_in::fail_with(cudaErrorCudartUnloading);
  EXPECT_EQ(driver.api().deallocate(1, PINION_MEMORY_DEVICE, 8, address), PINION_OK);
  EXPECT_TRUE(stream.idle());
}

TEST_F(CudaDriver, LeavesTheThreadsDeviceAsItWas) {
  cudaSetDevice(0);
  download(upload(Words(5)), 5);
  int current = -1;
  cudaGetDevice(&current);
  EXPECT_EQ(current, 0);
}

TEST_F(CudaDriver, ARankOnTheSecondGpuMakesNoContextOnTheFirst) {
  stand_in::forget_contexts();
  std::jthread([&] {
    Words host(5);
    download(upload(host), 5);
    PinnedSpace space(driver);
    space.pool().deallocate(space.allocate(8));
    space.unpin(space.pin(host.data(), 8));
  }).join();
  EXPECT_TRUE(stand_in::has_context(1));
  EXPECT_FALSE(stand_in::has_context(0));
}

TEST_F(CudaDriver, PinsAReadOnlyMapping) {
  void* page = mmap(nullptr, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  PinnedSpace space(driver);
  PinnedRange& range = space.pin(page, 4096);
  EXPECT_TRUE(stand_in::is_pinned(page));
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  space.unpin(range);
  munmap(page, 4096);
}

TEST(CudaProbe, ASlotThatIsLiveBeforeItsWordOrRowArrivesGivesNoWrongRow) {
  const Words keys{11, 12, 13};
  std::vector<hash::Bucket> table(2);
  hash::cpu_build({sizeof(PinionHashBuild), table.data(), 1, 0, keys.data(), keys.size()},
                  kCallingThread);
  const auto find = [&](uint64_t word, bool words_arrived) {
    PinionHashLookup lookup{};
    lookup.table = table.data();
    lookup.bucket_count = 1;
    lookup.row_count = keys.size();
    lookup.queries = &word;
    return drivers::cuda::find_row_with(lookup, 0, [&](hash::Bucket bucket) {
      words_arrived ? (void)std::ranges::fill(bucket.rows, 0)
                    : (void)std::ranges::fill(bucket.keys, 0);
      return bucket;
    });
  };
  EXPECT_EQ(find(13, true), 2);
  EXPECT_EQ(find(0, false), -1);
}

TEST_F(CudaDriver, GathersRowsOfEveryWidthInBatchesOfEverySize) {
  constexpr uint64_t kKeys = 50;
  Words keys(kKeys);
  std::iota(keys.begin(), keys.end(), 0);
  const uint64_t buckets = hash::bucket_count_for(kKeys);
  hash::Bucket* table = upload(std::vector<hash::Bucket>(1 + buckets));
  build_table(runtime, stream, {sizeof(PinionHashBuild), table, buckets, 5, upload(keys), kKeys});
  std::mt19937_64 random(0);
  // The large batches give a warp 32, 8 and 2 queries, with a last warp that is not full.
  for (const auto& [width, count] : std::vector<std::pair<uint64_t, uint64_t>>{
           {1, 1}, {1, 33}, {6, 77}, {48, 5}, {600, 9}, {3, 524301}, {9, 131101}, {17, 32801}}) {
    std::vector<uint8_t> values(kKeys * width);
    std::ranges::generate(values, std::ref(random));
    Words queries(count);
    std::ranges::generate(queries, [&] { return random() % (kKeys + 9); });
    std::vector<uint8_t> expected((count + 1) * width);  // the last row must stay as it is
    PinionHashLookup lookup{};
    lookup.table = table;
    lookup.bucket_count = buckets;
    lookup.row_count = kKeys;
    lookup.queries = upload(queries);
    lookup.count = count;
    lookup.out = upload(expected);
    lookup.values = upload(values);
    lookup.row_bytes = lookup.row_stride = width;
    std::ranges::fill(lookup.fill, 7);
    look_up(runtime, stream, lookup);
    for (uint64_t i = 0; i < count * width; ++i) {
      const uint64_t row = queries[i / width];
      expected[i] = row < kKeys ? values[(row * width) + (i % width)] : 7;
    }
    ASSERT_TRUE(download(static_cast<uint8_t*>(lookup.out), expected.size()) == expected) << width;
  }
}

TEST_F(CudaDriver, CopiesAndMapsAcrossRegistrations) {
  Words host(1000);
  std::iota(host.begin(), host.end(), 0);
  PinnedSpace space(driver);
  PinnedRange& middle = space.pin(&host[100], 800);
  const auto map = [&](size_t first, size_t count) {
    const void* mapped = nullptr;
    return runtime.cuda_extension()->map_pinned(1, &host[first], count * 8, &mapped);
  };
  EXPECT_EQ(download(upload(host), host.size()), host);
  EXPECT_EQ(map(100, 101), PINION_UNSUPPORTED);
  PinnedRange& around = space.pin(&host[50], 4000);
  EXPECT_EQ(download(upload(host), host.size()), host);
  EXPECT_EQ(map(50, 500), PINION_OK);
  space.unpin(middle);
  space.unpin(around);
  EXPECT_FALSE(stand_in::is_pinned(&host[100]));
}

TEST_F(CudaDriver, FillsAtEveryAlignment) {
  std::vector<uint8_t> pattern(16);
  std::iota(pattern.begin(), pattern.end(), 1);
  for (size_t offset = 0; offset < 17; ++offset) {
    for (const size_t bytes : {1, 15, 16, 17, 40}) {
      std::vector<uint8_t> expected(64);
      uint8_t* memory = upload(expected);
      fill(stream, memory + offset, bytes, FillPattern(pattern));
      for (size_t i = 0; i < bytes; ++i) {
        expected[offset + i] = pattern[i % 16];
      }
      ASSERT_EQ(download(memory, 64), expected) << offset << " " << bytes;
    }
  }
}

TEST_F(CudaDriver, ThreadsThatRaceToBuildKeepFirstPositions) {
  for (const uint64_t range : {1UL, 40UL, 9000UL, UINT64_MAX}) {
    Words keys(20000);
    std::ranges::generate(
        keys, [range, random = std::mt19937_64(range)]() mutable { return random() % range; });
    // Nearly full, so that keys wrap round.
    std::vector<hash::Bucket> expected(1 + 4100);
    PinionHashBuild build{sizeof(build), expected.data(), 4100, range, keys.data(), keys.size()};
    const int64_t repeat = hash::cpu_build(build, kCallingThread);
    hash::Bucket* from_cpu = upload(expected);
    build.table = upload(expected);
    build.keys = upload(keys);
    EXPECT_EQ(build_table(runtime, stream, build), repeat);
    EXPECT_EQ(find(static_cast<hash::Bucket*>(build.table), 4100, keys),
              find(from_cpu, 4100, keys));
  }
}

TEST_F(CudaDriver, ThreadsThatRaceToAppendReuseErasedSlots) {
  constexpr uint64_t kCount = 6000;
  const uint64_t buckets = hash::bucket_count_for(3 * kCount);
  hash::Bucket* table = upload(std::vector<hash::Bucket>(1 + buckets));
  Words keys(2 * kCount);
  std::iota(keys.begin(), keys.end(), 0);
  Rows rows(keys.begin(), keys.end());
  build_table(runtime, stream, {sizeof(PinionHashBuild), table, buckets, 5, upload(keys), kCount});
  PinionHashUpdate update{sizeof(update), table, buckets, upload(keys), upload(rows), kCount, 0};
  erase_keys(runtime, stream, update);
  EXPECT_EQ(find(table, buckets, keys), Rows(keys.size(), -1));

  update.rows = nullptr;
  update.count = keys.size();
  update.row_end = 3 * kCount;
  append_keys(runtime, stream, update);
  std::iota(rows.begin(), rows.end(), kCount);
  EXPECT_EQ(find(table, buckets, keys), rows);
  const auto lines = download(table, 1 + buckets);
  EXPECT_STREQ(hash::cpu_audit(lines.data(), buckets, 3 * kCount), nullptr);
  EXPECT_TRUE(std::all_of(lines.begin() + 1, lines.end(), [](const hash::Bucket& bucket) {
    return hash::taken_slots(bucket.state) == (bucket.state & hash::kAllSlots);
  }));
}

}  // namespace
}  // namespace pinion
