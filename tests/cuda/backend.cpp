#include "tests/cuda/backend.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_copy_from.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/strides.h>
#include <stand_in.h>
#include <torch/library.h>

#include <array>
#include <bit>
#include <map>
#include <mutex>
#include <tuple>

#include "backend/torch/compat.h"
#include "ops/aten/kernels.h"
#include "tests/cuda/state.h"

namespace stand_in {
namespace {

void check(cudaError_t error) {
  TORCH_CHECK(error == cudaSuccess, "the stand-in runtime gave error ", static_cast<int>(error));
}

c10::Device current() {
  int device = 0;
  check(cudaGetDevice(&device));
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(device)};
}

thread_local std::array<c10::StreamId, kDevices> current_streams{};

// A stream's id is its handle.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  [[nodiscard]] c10::DeviceType type() const override { return c10::kCUDA; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  [[nodiscard]] c10::Device getDevice() const override { return current(); }
  void setDevice(c10::Device device) const override { check(cudaSetDevice(device.index())); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    cudaSetDevice(device.index());
  }
  [[nodiscard]] c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = current();
    setDevice(device);
    return previous;
  }
  [[nodiscard]] c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::UNSAFE, device, current_streams.at(device.index()));
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream previous = getStream(stream.device());
    current_streams.at(stream.device_index()) = stream.id();
    return previous;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    check(cudaStreamSynchronize(native(stream)));
  }
  [[nodiscard]] void* getStreamNativeHandle(c10::Stream stream) const override {
    return std::bit_cast<void*>(stream.id());
  }
};

cudaStream_t stream_of(c10::Device device) {
  return native(Guard().getStream(device));
}

// Like PyTorch's, it gives a freed block to its stream's next request of that size at once.
struct Cache {
  using Kind = std::tuple<int, size_t, cudaStream_t>;

  std::mutex mutex;  // guards all below
  bool initialised = false;
  std::map<void*, Kind> blocks;
  std::multimap<Kind, void*> idle;
  size_t allocated = 0;
};

Cache& cache() {
  static auto* const instance = new Cache;  // tensors are freed until exit
  return *instance;
}

void give_back(void* address) {
  const std::scoped_lock lock(cache().mutex);
  cache().idle.emplace(cache().blocks.at(address), address);
  cache().allocated -= std::get<size_t>(cache().blocks.at(address));
}

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    const std::scoped_lock lock(cache().mutex);
    TORCH_CHECK(cache().initialised, "Allocator not initialized for device");
    const Cache::Kind kind(current_device(), bytes, stream_of(current()));
    void* address = nullptr;
    if (auto block = cache().idle.extract(kind)) {
      address = block.mapped();
    } else if (bytes > 0) {
      check(cudaMalloc(&address, bytes));
      cache().blocks[address] = kind;
    }
    cache().allocated += bytes;
    return {address, address, give_back, current()};
  }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "the stand-in has no lazy clones");
  }
};

// Never frees, so it need not hear of streams.
struct HostAllocator final : at::HostAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* address = nullptr;
    check(cudaHostAlloc(&address, bytes + 1, cudaHostAllocPortable));
    ++stats.num_host_alloc;
    return {address, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool record_event(void* /*address*/, void* /*context*/, c10::Stream /*stream*/) override {
    return false;
  }
  void empty_cache() override {}
  at::HostStats get_stats() override { return stats; }
  void reset_accumulated_stats() override { stats = {}; }
  void reset_peak_stats() override {}

  at::HostStats stats;
};

struct CUDAHooks final : at::CUDAHooksInterface {
  explicit CUDAHooks(at::CUDAHooksArgs /*arguments*/) {}
  void init() const override {
    const std::scoped_lock lock(cache().mutex);
    cache().initialised = true;
  }
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasCUDA() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const override { return kDevices; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  [[nodiscard]] at::Allocator* getPinnedMemoryAllocator() const override {
    return at::getHostAllocator(at::kCUDA);
  }
  [[nodiscard]] at::Generator getNewGenerator(c10::DeviceIndex /*index*/) const override {
    return at::detail::createCPUGenerator();
  }
};

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  at::globalContext().lazyInitDevice(at::kCUDA);
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, c10::GetAllocator(at::kCUDA),
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> layout, std::optional<at::Device> device,
                 std::optional<bool> pinned, std::optional<at::MemoryFormat> /*format*/) {
  return empty_strided(size, c10::contiguous_strides(size), dtype, layout, device, pinned);
}

const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef size,
                         std::optional<at::MemoryFormat> /*format*/) {
  if (self.sizes() != size) {
    const at::Tensor larger = self.new_empty(size);
    TORCH_CHECK_NOT_IMPLEMENTED(self.numel() == 0, "the stand-in resizes only empty tensors");
    self.storage().set_data_ptr_noswap(pinion::compat::take_data(larger.storage(), self.device()));
    self.storage().set_nbytes(larger.nbytes());
    pinion::compat::point_at(self, self.storage(), size, larger.strides(), 0);
  }
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): ATen's signature.
}

// Does not keep the tensor alive, just as a queued kernel would not.
at::Tensor as_cpu(const at::Tensor& tensor) {
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

at::Tensor& copy(at::Tensor& self, const at::Tensor& from, bool non_blocking) {
  if (pinion::is_pinion(from)) {  // as PyTorch's copy_ does for a device that it does not know
    at::_copy_from(from, self, non_blocking);
    return self;
  }
  const c10::Device device = from.is_cuda() ? from.device() : self.device();
  const c10::DeviceGuard guard(device);
  check(queue(stream_of(device), [to = as_cpu(self), source = as_cpu(from)] { to.copy_(source); }));
  const at::Tensor& host = from.is_cpu() ? from : self;
  if (non_blocking && host.is_cpu() && is_pinned(host.data_ptr())) {
    at::getHostAllocator(at::kCUDA)->record_event(
        host.data_ptr(), host.storage().data_ptr().get_context(), Guard().getStream(device));
  } else if (from.device() != self.device()) {
    check(cudaStreamSynchronize(stream_of(device)));
  }
  return self;
}

at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return to.resize_(from.sizes()).copy_(from);
}

// The one operator that returns before it has run, as all real ones do.
at::Tensor neg(const at::Tensor& self) {
  at::Tensor result = self.new_empty(self.sizes());
  const c10::DeviceGuard guard(self.device());
  check(queue(stream_of(self.device()),
              [to = as_cpu(result), from = as_cpu(self)] { to.copy_(from).neg_(); }));
  return result;
}

// It goes through the host, where a real kernel would wait only for a result or a shape.
void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const bool waits =
      op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  const CountAs counted(waits ? 1 : 0);
  at::native::cpu_fallback(op, stack);
}

TORCH_LIBRARY_IMPL(_, CUDA, all) {
  all.fallback(torch::CppFunction::makeFromBoxedFunction<fallback>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, aten) {
  pinion::register_views(aten);
  aten.impl("empty.memory_format", TORCH_FN(empty));
  aten.impl("empty_strided", TORCH_FN(empty_strided));
  aten.impl("resize_", TORCH_FN(resize));
  aten.impl("copy_", TORCH_FN(copy));
  aten.impl("_copy_from_and_resize", TORCH_FN(copy_and_resize));
  aten.impl("neg", TORCH_FN(neg));
}

[[maybe_unused]] const bool kInstalled = [] {
  static Guard guard;
  at::set_num_threads(1);  // only a stream's own thread may touch device memory
  c10::impl::registerDeviceGuard(c10::kCUDA, &guard);
  c10::SetAllocator(c10::kCUDA, new DeviceAllocator);
  at::setHostAllocator(c10::kCUDA, new HostAllocator);
  at::CUDAHooksRegistry()->Register("CUDAHooks", [](at::CUDAHooksArgs arguments) {
    return std::unique_ptr<at::CUDAHooksInterface>(std::make_unique<CUDAHooks>(arguments));
  });
  return true;
}();

}  // namespace

c10::Stream side_stream(c10::DeviceIndex device) {
  static std::array<cudaStream_t, kDevices> streams{};
  const c10::DeviceGuard guard({c10::kCUDA, device});
  if (streams.at(device) == nullptr) {
    check(cudaStreamCreateWithFlags(&streams.at(device), cudaStreamNonBlocking));
  }
  return c10::Stream(c10::Stream::UNSAFE, guard.current_device(),
                     std::bit_cast<c10::StreamId>(streams.at(device)));
}

size_t allocated_bytes() {
  const std::scoped_lock lock(cache().mutex);
  return cache().allocated;
}

Hold::Hold(cudaStream_t stream) {
  check(queue(stream, [released = released_.get_future().share()] { released.wait(); }));
}

}  // namespace stand_in
