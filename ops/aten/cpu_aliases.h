// Shows device tensors to one CPU kernel without copying, and brings its results back.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

namespace pinion {

// The device memory must be CPU-addressable, and no stream may be using it.
class CpuAliases {
 public:
  // Equal tensors and storages get equal aliases, so the kernel's overlap checks still work.
  at::Tensor alias(const at::Tensor& tensor);

  // Gives the device tensors what the kernel did to their aliases' sizes and storage.
  void write_back();

  // A kernel's result as a tensor on `device`. Memory from a CpuRedirect moves over as it is.
  at::Tensor adopt(const at::Tensor& result, c10::Device device);

 private:
  template <class T>
  struct Pair {
    T device;
    T cpu;
  };

  c10::Storage alias_storage(const c10::Storage& storage);
  c10::Storage adopt_storage(const c10::Storage& cpu, c10::Device device, bool may_take);

  c10::SmallVector<Pair<at::Tensor>, 4> tensors_;
  c10::SmallVector<Pair<c10::Storage>, 4> storages_;
};

}  // namespace pinion
