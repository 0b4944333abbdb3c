#include "ops/memory/huge_pages.h"

#include <ATen/ops/empty.h>
#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace pinion {

at::Tensor empty_on_huge_pages(at::IntArrayRef size, const at::TensorOptions& options) {
  constexpr size_t kHugePage = size_t{2} << 20U;
  at::Tensor tensor = at::empty(size, options);
  if (tensor.is_cpu() && tensor.nbytes() >= 2 * kHugePage) {
    auto* data = static_cast<std::byte*>(tensor.mutable_data_ptr());
    const size_t head = -reinterpret_cast<uintptr_t>(data) % kHugePage;
    madvise(data + head, (tensor.nbytes() - head) / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
  return tensor;
}

at::Tensor copy_to_huge_pages(const at::Tensor& tensor, at::Device device, bool non_blocking) {
  return empty_on_huge_pages(tensor.sizes(), tensor.options().device(device))
      .copy_(tensor, non_blocking);
}

}  // namespace pinion
