// Passes device tensors to a CPU or CUDA kernel as aliases, and writes its results back. Memory
// that the kernel can address is used in place; other memory is staged through a host copy.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <utility>

#include "backend/runtime/stream.h"

namespace pinion {

// kPatch is an update of some elements, such as those at an index. It keeps the tensor's shape.
enum class Access : uint8_t { kRead, kUpdate, kPatch, kOverwrite };

// Throws the error for quantized and oneDNN tensors, which cannot be aliased.
[[noreturn]] void refuse_layout(c10::Device device);

class Aliases {
 public:
  // `kind` is the kernel's device type: the CPU, or CUDA if runs_on_cuda(). A kernel that also gets
  // real `cuda` tensors must stay on their stream.
  explicit Aliases(c10::DeviceType kind = c10::kCPU, bool keeps_cuda_stream = false)
      : kind_(kind), keeps_cuda_stream_(keeps_cuda_stream) {}
  ~Aliases();
  Aliases(const Aliases&) = delete;
  Aliases& operator=(const Aliases&) = delete;

  // Orders the kernel after the device's current stream. The CPU synchronizes with that stream. On
  // CUDA it becomes the current stream while this object lives, or else CUDA's stream waits for it.
  void follow(c10::Device device);

  // Calls follow() for the tensor's device. The same tensor or storage always gets the same alias,
  // so the kernel's overlap checks still work. Make the aliases for kOverwrite last.
  at::Tensor alias(const at::Tensor& tensor, Access access);

  // Orders the devices' streams after the kernel, and applies the kernel's changes to the aliases
  // (data, sizes and storage) to the device tensors.
  void write_back();

  // A kernel's result as a tensor on `device`. Memory from a CpuRedirect or CUDA is not copied.
  at::Tensor adopt(const at::Tensor& result, c10::Device device);

  // How many bytes have been downloaded and uploaded.
  [[nodiscard]] int64_t staged_bytes() const { return staged_bytes_; }

 private:
  struct TensorPair {
    at::Tensor device;
    at::Tensor alias;
    bool needs_upload;
    c10::Storage before{};  // for kPatch, the elements as they were downloaded
  };
  struct SparsePair {
    at::Tensor device;
    at::Tensor alias;
    bool written;
  };
  struct StoragePair {
    c10::Storage device;
    c10::Storage alias;
  };

  [[nodiscard]] bool stages(c10::Device device) const;
  at::Tensor alias_sparse(const at::Tensor& tensor, bool written);
  void write_back_sparse(const SparsePair& pair);
  c10::Storage alias_storage(const c10::Storage& storage, bool staged);
  c10::Storage adopt_storage(const c10::Storage& alias, c10::Device device, bool may_take);

  c10::DeviceType kind_;
  bool keeps_cuda_stream_;
  int64_t staged_bytes_ = 0;
  c10::SmallVector<c10::Stream, 1> replaced_;  // the CUDA streams to make current again
  // Each device's stream, and the CUDA stream that it has still to wait for.
  c10::SmallVector<std::pair<const Stream*, const Stream*>, 1> handed_over_;
  c10::SmallVector<TensorPair, 4> tensors_;
  c10::SmallVector<SparsePair, 0> sparse_;  // their parts are among tensors_
  c10::SmallVector<StoragePair, 4> storages_;
};

}  // namespace pinion
