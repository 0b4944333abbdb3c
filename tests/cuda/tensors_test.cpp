// Tables and pinned memory beside plain `cuda` tensors, in a process that never registers.
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/tensor.h>
#include <c10/core/StreamGuard.h>
#include <gtest/gtest.h>
#include <pinion/hash_map.h>
#include <pinion/hash_tensor.h>
#include <pinion/pinning.h>
#include <stand_in.h>

#include <vector>

#include "backend/torch/cuda_bridge.h"
#include "ops/hash/relabel.h"
#include "ops/memory/pinning.h"
#include "tests/cpp/expect_error.h"
#include "tests/cuda/backend.h"

namespace pinion {
namespace {

using stand_in::Hold;

const at::Device kGpu(at::kCUDA, 0);

at::Tensor longs(const std::vector<int64_t>& values) {
  return at::tensor(at::IntArrayRef(values));
}

class CudaTensors : public testing::Test {
 protected:
  static void SetUpTestSuite() { replace_cuda_driver(CUDA_DRIVER); }

  const at::Tensor keys = at::arange(3000).mul(7919);
  const at::Tensor values = at::arange(9000, at::kFloat).view({3000, 3});
  const at::Tensor query = at::randint(4000, {50, 60}).mul(7919);
  const HashTensor on_cpu{keys, values};
};

TEST_F(CudaTensors, GiveTheCpusAnswersWhereverTheyWereBuilt) {
  const at::Device second(at::kCUDA, 1);
  const HashTensor built(keys, values.to(second));
  for (const HashTensor& table : {built, on_cpu.to(kGpu), built.to(at::kCPU)}) {
    const at::Tensor rows = table.get(query.to(table.values().device()), -1);
    EXPECT_EQ(rows.device(), table.values().device());
    EXPECT_TRUE(rows.cpu().equal(on_cpu.get(query, -1)));
    EXPECT_TRUE(table.find(query.to(at::kDouble)).cpu().equal(on_cpu.find(query)));
  }
  EXPECT_TRUE(fails_with<c10::ValueError>("positions 0 and 2",
                                          [] { return HashMap(longs({5, 6, 5}).to(kGpu)); }));
}

TEST_F(CudaTensors, ALookupQueuesOnTheCurrentStreamAndDoesNotWait) {
  const HashTensor table = on_cpu.to(kGpu);
  const at::Tensor source = query.to(kGpu);
  const at::Tensor late = source.new_empty(source.sizes());
  const c10::Stream side = stand_in::side_stream();
  const c10::StreamGuard guard(side);
  at::Tensor rows;
  at::Tensor found;
  {
    const Hold hold(stand_in::native(side));
    const uint64_t waits = stand_in::host_waits();
    late.copy_(source);
    rows = table.get(late, -1);
    found = table.find(late);
    EXPECT_EQ(stand_in::host_waits(), waits);
  }
  EXPECT_TRUE(rows.cpu().equal(on_cpu.get(query, -1)));
  EXPECT_TRUE(found.cpu().equal(on_cpu.find(query)));
}

TEST_F(CudaTensors, AMapChangesAsOnTheCpu) {
  HashMap model(longs({}));
  HashMap map = model.to(kGpu);
  for (int step = 0; step < 12; ++step) {
    const at::Tensor batch = at::randint(5000, {step % 4 == 1 ? 1 : 1500, 2});
    if (step % 3 == 2) {
      EXPECT_TRUE(map.erase(batch.to(kGpu)).cpu().equal(model.erase(batch)));
    } else {
      EXPECT_TRUE(map.insert(batch.to(kGpu)).cpu().equal(model.insert(batch)));
    }
    EXPECT_EQ(map.size(), model.size());
  }
  EXPECT_TRUE(map.compact().cpu().equal(model.compact()));
  EXPECT_TRUE(map.keys().items.cpu().equal(model.keys().items));
  EXPECT_TRUE(hash::relabel(query.to(kGpu)).rows.cpu().equal(hash::relabel(query).rows));
}

TEST_F(CudaTensors, AnInsertWaitsOnlyForTheCountsThatItNeeds) {
  HashMap map = HashMap(longs({1, 2})).to(kGpu);
  map.reserve(100);
  const auto waits_of = [&](const std::vector<int64_t>& batch, const std::vector<int64_t>& rows) {
    const at::Tensor on_gpu = longs(batch).to(kGpu);
    const uint64_t before = stand_in::host_waits();
    const at::Tensor found = map.insert(on_gpu);
    const uint64_t waits = stand_in::host_waits() - before;
    EXPECT_TRUE(found.cpu().equal(longs(rows)));
    return waits;
  };
  EXPECT_EQ(waits_of({2, 1, 2}, {1, 0, 1}), 1);
  EXPECT_EQ(waits_of({5, 1, 6}, {2, 0, 3}), 2);
  EXPECT_EQ(waits_of({7, 8, 7, 1}, {4, 5, 4, 0}), 3);
}

TEST_F(CudaTensors, PinningWhatPyTorchHasPinnedChangesNothing) {
  const at::Tensor pinned = keys.pin_memory();
  pin_(pinned);
  EXPECT_TRUE(is_pinned(pinned));
  EXPECT_TRUE(fails_with<c10::ValueError>("pinned pool", [&] { unpin_(pinned); }));
}

TEST_F(CudaTensors, KeysMayBeStrings) {
  using Strings = std::vector<std::string_view>;
  HashMap map = HashMap(Keys(Strings{"a"})).to(kGpu);
  EXPECT_TRUE(map.insert(Keys(Strings{"bc", "a", "", "bc"})).cpu().equal(longs({1, 0, 2, 1})));
  EXPECT_TRUE(map.find(Keys(Strings{"", "b"})).cpu().equal(longs({2, -1})));
}

TEST_F(CudaTensors, TheGpuReadsAPinnedTableInPlace) {
  const at::Tensor on_gpu = query.to(kGpu);
  EXPECT_TRUE(fails_with<c10::Error>("only in pinned memory", [&] { return on_cpu.get(on_gpu); }));
  const HashTensor pinned = on_cpu.pin_memory();
  const size_t before = stand_in::allocated_bytes();
  const at::Tensor rows = pinned.get(on_gpu, -1);
  EXPECT_EQ(rows.device(), kGpu);
  EXPECT_EQ(stand_in::allocated_bytes() - before, rows.nbytes());
  EXPECT_TRUE(rows.cpu().equal(on_cpu.get(query, -1)));

  HashMap map = HashMap(keys).pin_memory();
  map.insert(longs({1, 2}));
  EXPECT_TRUE(map.find(longs({2}).to(kGpu)).cpu().equal(longs({3001})));
  EXPECT_TRUE(fails_with<c10::Error>("same device", [&] { return map.erase(on_gpu); }));
}

TEST_F(CudaTensors, CudaSeesPinionsMemoryAsPinned) {
  EXPECT_TRUE(pinned_empty({5}, at::kLong).is_pinned());
  // Two tensors in one page, the second of which runs on past it.
  std::vector<int64_t> memory(1000, 7);
  const at::Tensor first = at::from_blob(memory.data(), {3}, at::kLong);
  const at::Tensor second = at::from_blob(&memory[3], {997}, at::kLong);
  pin_storage(first.storage());
  EXPECT_TRUE(first.is_pinned());
  EXPECT_FALSE(second.is_pinned());
  unpin_storage(first.storage());
  EXPECT_FALSE(first.is_pinned());
}

TEST_F(CudaTensors, PinnedMemoryIsNotReusedWhileACudaCopyReadsIt) {
  const at::Tensor target = at::empty({1000}, at::device(kGpu).dtype(at::kLong));
  {
    const Hold hold(nullptr);
    target.copy_(pinned_empty({1000}, at::kLong).fill_(1), /*non_blocking=*/true);
    pinned_empty({1000}, at::kLong).fill_(2);
  }
  EXPECT_EQ(target.cpu().sum().item<int64_t>(), 1000);
}

TEST_F(CudaTensors, PyTorchsOwnPinnedPoolStillAnswers) {
  pinned_empty({1}, at::kLong);
  at::HostAllocator& allocator = *at::getHostAllocator(at::kCUDA);
  allocator.reset_accumulated_stats();
  EXPECT_TRUE(keys.pin_memory().is_pinned());
  EXPECT_EQ(allocator.get_stats().num_host_alloc, 1);
}

}  // namespace
}  // namespace pinion
