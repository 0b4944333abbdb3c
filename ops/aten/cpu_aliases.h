// Shows device tensors to one CPU kernel, and brings its results back. Memory that the CPU can
// address is used in place; opaque memory is staged through a host copy.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <cstdint>

namespace pinion {

enum class Access : uint8_t { kRead, kUpdate, kOverwrite };

class CpuAliases {
 public:
  // Waits for the device's current stream. Equal tensors and storages get equal aliases, so the
  // kernel's overlap checks still work. Make the aliases for kOverwrite last.
  at::Tensor alias(const at::Tensor& tensor, Access access);

  // Gives the device tensors what the kernel did to their aliases.
  void write_back();

  // A kernel's result as a tensor on `device`. Memory from a CpuRedirect moves over as it is.
  at::Tensor adopt(const at::Tensor& result, c10::Device device);

 private:
  struct TensorPair {
    at::Tensor device;
    at::Tensor cpu;
    bool needs_upload;
  };
  struct StoragePair {
    c10::Storage device;
    c10::Storage cpu;
  };

  c10::Storage alias_storage(const c10::Storage& storage, bool staged);
  c10::Storage adopt_storage(const c10::Storage& cpu, c10::Device device, bool may_take);

  c10::SmallVector<TensorPair, 4> tensors_;
  c10::SmallVector<StoragePair, 4> storages_;
};

}  // namespace pinion
