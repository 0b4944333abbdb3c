// The `pinion` device on the cuda driver, where PyTorch has CUDA kernels of its own.
#include <ATen/Context.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/ops/add.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/tensor.h>
#include <c10/core/StreamGuard.h>
#include <gtest/gtest.h>
#include <pinion/hash_tensor.h>
#include <stand_in.h>

#include <optional>
#include <thread>

#include "backend/torch/compat.h"
#include "backend/torch/cuda_bridge.h"
#include "backend/torch/generator.h"
#include "backend/torch/guard.h"
#include "backend/torch/pinned_allocator.h"
#include "backend/torch/process_state.h"
#include "ops/aten/fallback_counts.h"
#include "ops/device/register.h"
#include "ops/memory/pinning.h"
#include "tests/cuda/backend.h"

namespace pinion {
namespace {

using stand_in::Hold;

const at::Device kDevice(kDeviceType, 0);

cudaStream_t own_stream() {
  return reinterpret_cast<cudaStream_t>(current_stream(kDevice).handle());
}

// Time for work that was wrongly left free to run. A correct order passes however long this is.
void let_streams_run() {
  std::this_thread::sleep_for(std::chrono::milliseconds(30));
}

class CudaAliases : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    from_cudas_pool = at::getHostAllocator(at::kCUDA)->allocate(8).get();  // which never frees
    warnings = register_quietly({.driver = CUDA_DRIVER}, {});
  }
  void TearDown() override { EXPECT_TRUE(fallback_counts().empty()); }

  static inline void* from_cudas_pool = nullptr;
  static inline std::vector<std::string> warnings;
  const at::Tensor host = at::arange(12, at::kFloat).view({3, 4});
};

TEST_F(CudaAliases, RegisteringWarnsOnceThatCudaAutogradEnds) {
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_NE(warnings[0].find("autograd on `cuda` tensors"), std::string::npos);
  EXPECT_TRUE(register_quietly({.driver = CUDA_DRIVER}, {}).empty());
}

TEST_F(CudaAliases, OperatorsRunAsCudasOnEveryDevice) {
  for (const at::Device device : {kDevice, at::Device(kDeviceType, 1)}) {
    const at::Tensor x = host.to(device);
    const at::Tensor product = x.t().mm(x).add_(1);
    EXPECT_EQ(product.device(), device);
    EXPECT_TRUE(product.cpu().equal(host.t().mm(host).add(1)));
    EXPECT_EQ(x.sum().item<float>(), 66);
    EXPECT_TRUE(at::arange(12, x.options()).cpu().equal(host.view(-1)));

    at::Tensor out = at::empty({0}, x.options());
    const at::Tensor view = out.view(-1);
    at::add_out(out, x, x);
    EXPECT_TRUE(out.cpu().equal(host.mul(2)));
    EXPECT_TRUE(view.is_alias_of(out));
  }
}

TEST_F(CudaAliases, ResultsStayInPyTorchsCudaMemory) {
  const at::Tensor x = host.to(kDevice);
  const auto in_pool = [] { return runtime().device(0).pool().stats().requested_bytes.current; };
  const size_t pool_before = in_pool();
  const size_t cuda_before = stand_in::allocated_bytes();
  {
    const at::Tensor result = x.neg();
    EXPECT_EQ(stand_in::allocated_bytes() - cuda_before, result.nbytes());
    EXPECT_EQ(in_pool(), pool_before);
  }
  EXPECT_EQ(stand_in::allocated_bytes(), cuda_before);
}

TEST_F(CudaAliases, AKernelWaitsForTheDevicesStreamAndTheHostDoesNot) {
  const at::Tensor x = at::empty({3, 4}, kDevice).zero_();
  const at::Tensor pinned = host.pin_memory();
  at::Tensor result;
  {
    const Hold hold(own_stream());
    const uint64_t waits = stand_in::host_waits();
    result = x.copy_(pinned, /*non_blocking=*/true).neg();
    EXPECT_EQ(stand_in::host_waits(), waits);
    let_streams_run();
  }
  EXPECT_TRUE(result.cpu().equal(host.neg()));
}

TEST_F(CudaAliases, TheDevicesStreamWaitsForACopyFromACudaTensor) {
  const at::Tensor x = host.add(50).to(kDevice);
  const at::Tensor back = pinned_empty({3, 4}, at::kFloat);
  {
    const at::Tensor on_cuda = x.to(at::kCUDA);
    const Hold hold(nullptr);
    back.copy_(x.copy_(on_cuda.neg()), /*non_blocking=*/true);
    let_streams_run();
  }
  current_stream(kDevice).synchronize();
  EXPECT_TRUE(back.equal(host.add(50).neg()));
}

TEST_F(CudaAliases, AKernelRunsOnTheDevicesOwnStreamWithoutEvents) {
  const at::Tensor x = host.to(kDevice);
  const c10::Stream before = current_cuda_stream(0);
  const Hold cudas_own(nullptr);
  at::Tensor result;
  {
    const Hold hold(own_stream());
    const uint64_t calls = stand_in::ordering_calls();
    result = x.neg().neg();
    EXPECT_EQ(stand_in::ordering_calls(), calls);
  }
  EXPECT_EQ(current_cuda_stream(0), before);
  EXPECT_TRUE(result.cpu().equal(host));
}

TEST_F(CudaAliases, ACopyFromAFactorysPinnedMemoryDoesNotBlock) {
  const at::Tensor x = at::empty({3, 4}, kDevice);
  const auto pinned = [] { return at::empty({3, 4}, at::TensorOptions().pinned_memory(true)); };
  ASSERT_TRUE(is_pinned_address(pinned().data_ptr()));
  {
    const Hold hold(own_stream());
    x.copy_(pinned().copy_(host), /*non_blocking=*/true);
    pinned().zero_();
  }
  EXPECT_TRUE(x.cpu().equal(host));
}

TEST_F(CudaAliases, AFreedResultIsNotReusedWhileAnotherStreamReadsIt) {
  const at::Tensor numbers = at::arange(77, at::kFloat);
  const at::Tensor other = numbers.add(100).to(kDevice);
  const at::Tensor back = pinned_empty({77}, at::kFloat);
  at::Tensor result = numbers.to(kDevice).neg();
  runtime().device(0).synchronize();
  const void* address = result.data_ptr();
  {
    std::optional<Hold> hold;
    {
      const c10::StreamGuard side(
          c10::impl::getDeviceGuardImpl(kDeviceType)->getNewStream(kDevice));
      hold.emplace(own_stream());
      back.copy_(result, /*non_blocking=*/true);
    }
    result.reset();
    ASSERT_EQ(other.neg().data_ptr(), address);
    let_streams_run();
  }
  runtime().device(0).synchronize();
  EXPECT_TRUE(back.equal(numbers.neg()));
}

TEST_F(CudaAliases, CopiesGoStraightBetweenGpusAndToCudaTensors) {
  const at::Tensor x = host.to(kDevice);
  EXPECT_TRUE(x.t().to(at::Device(kDeviceType, 1)).cpu().equal(host.t()));
  EXPECT_TRUE(x.to(at::kCUDA).to(kDevice).cpu().equal(host));
  EXPECT_TRUE(x.to(at::kComplexFloat).cpu().equal(host.to(at::kComplexFloat)));
}

TEST_F(CudaAliases, RandomNumbersFollowTheDevicesGenerator) {
  const auto draw = [](uint64_t seed) {
    at::Generator(default_generator(kDevice)).set_current_seed(seed);
    return std::pair(at::rand({9}, kDevice).cpu(), at::rand({9}, kDevice).cpu());
  };
  const auto [first, second] = draw(1);
  EXPECT_FALSE(first.equal(second));
  EXPECT_TRUE(draw(1).second.equal(second));
  EXPECT_FALSE(draw(2).first.equal(first));
}

TEST_F(CudaAliases, BothPoolsCountAsPinned) {
  EXPECT_TRUE(at::from_blob(from_cudas_pool, {2}).is_pinned());
  EXPECT_TRUE(host.pin_memory().is_pinned());
  EXPECT_FALSE(host.is_pinned());
}

TEST_F(CudaAliases, TablesGrowAndPassGradients) {
  const at::Tensor keys = at::tensor({7, 8, 9}).to(kDevice);
  HashMap map(keys);
  EXPECT_TRUE(map.insert(keys.add(2)).cpu().equal(at::arange(2, 5)));
  const at::Tensor leaf = host.to(kDevice).requires_grad_();
  HashTensor(keys, leaf).get(keys.add(1), 0).sum().backward();
  EXPECT_TRUE(leaf.grad().sum(1).cpu().equal(at::tensor({0.F, 4.F, 4.F})));
}

TEST(CudaBesideHost, FactoriesPinInTheRegisteredDevicesPool) {
  register_quietly({.driver = "host"}, {});
  const at::Tensor pinned = at::empty({3}, at::TensorOptions().pinned_memory(true));
  EXPECT_TRUE(pinned.is_pinned());
  EXPECT_EQ(pinned_stats().requested_bytes, pinned.nbytes());
}

}  // namespace
}  // namespace pinion
