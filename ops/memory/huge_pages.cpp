#include "ops/memory/huge_pages.h"

#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <span>

#include "allocator/pages.h"
#include "ops/memory/file_mapping.h"

namespace pinion {

namespace {

// The whole huge pages in a large CPU tensor.
std::span<std::byte> huge_pages_of(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || tensor.nbytes() < 2 * kHugePage) {
    return {};
  }
  auto* data = static_cast<std::byte*>(tensor.mutable_data_ptr());
  const size_t head = bytes_to_next_huge_page(data);
  return {data + head, (tensor.nbytes() - head) / kHugePage * kHugePage};
}

}  // namespace

at::Tensor empty_on_huge_pages(at::IntArrayRef size, const at::TensorOptions& options) {
  at::Tensor tensor = at::empty(size, options);
  if (const auto pages = huge_pages_of(tensor); !pages.empty()) {
    madvise(pages.data(), pages.size(), MADV_HUGEPAGE);
  }
  return tensor;
}

void zero_lazily(const at::Tensor& tensor) {
  const auto pages = huge_pages_of(tensor);
  // Only private memory reads as zeros after MADV_DONTNEED. The default allocator's is known to be.
  const bool is_plain =
      tensor.storage().data_ptr().get_deleter() == c10::GetDefaultCPUAllocator()->raw_deleter();
  if (pages.empty() || !is_plain || madvise(pages.data(), pages.size(), MADV_DONTNEED) != 0) {
    tensor.zero_();
    return;
  }
  auto* data = static_cast<std::byte*>(tensor.mutable_data_ptr());
  std::fill(data, pages.data(), std::byte{0});
  std::fill(pages.data() + pages.size(), data + tensor.nbytes(), std::byte{0});
}

at::Tensor copy_to_huge_pages(const at::Tensor& tensor, at::Device device, bool non_blocking) {
  check_mapped(tensor);
  at::Tensor copy = empty_on_huge_pages(tensor.sizes(), tensor.options().device(device));
  copy.copy_(tensor, non_blocking);
  check_mapped(tensor);
  return copy;
}

}  // namespace pinion
