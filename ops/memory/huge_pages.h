#pragma once

#include <ATen/core/Tensor.h>

namespace pinion {

// at::empty(), with large CPU tensors on huge pages where the system allows. The memory comes from
// PyTorch's allocator, so its profiler sees it.
at::Tensor empty_on_huge_pages(at::IntArrayRef size, const at::TensorOptions& options);

// Zeroes a contiguous tensor from empty_on_huge_pages(), or a part of one. Whole huge pages are
// handed back to the system instead, so they cost neither time nor memory until they are used.
void zero_lazily(const at::Tensor& tensor);

// A contiguous copy, allocated with empty_on_huge_pages().
at::Tensor copy_to_huge_pages(const at::Tensor& tensor, at::Device device, bool non_blocking);

}  // namespace pinion
