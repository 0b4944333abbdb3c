#include "ops/aten/staging.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "backend/runtime/transfers.h"
#include "backend/torch/compat.h"
#include "backend/torch/guard.h"
#include "backend/torch/process_state.h"

namespace pinion {
namespace {

// A copy costs about as much as moving this many bytes.
constexpr int64_t kCopyCost = 4096;

struct Dimension {
  int64_t stride;  // in bytes
  int64_t size;
};

template <class Visit>
void visit_offsets(std::span<const Dimension> dims, int64_t offset, const Visit& visit) {
  if (dims.empty()) {
    visit(offset);
    return;
  }
  for (int64_t i = 0; i < dims.back().size; ++i) {
    visit_offsets(dims.first(dims.size() - 1), offset + (i * dims.back().stride), visit);
  }
}

// Calls visit(offset, bytes) for ranges of the storage that together hold every element. A range
// may have gaps of up to `gap` bytes.
template <class Visit>
void visit_ranges(const at::Tensor& tensor, int64_t gap, const Visit& visit) {
  if (tensor.numel() == 0) {
    return;
  }
  if (tensor.is_nested()) {
    visit(0, static_cast<int64_t>(tensor.storage().nbytes()));
    return;
  }
  const auto element = static_cast<int64_t>(tensor.itemsize());
  c10::SmallVector<Dimension, 6> dims;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    dims.push_back({.stride = tensor.stride(dim) * element, .size = tensor.size(dim)});
  }
  std::ranges::sort(dims, {}, &Dimension::stride);
  std::span<const Dimension> outer(dims.data(), dims.size());
  int64_t bytes = element;
  for (; !outer.empty() && outer[0].stride <= bytes + gap; outer = outer.subspan(1)) {
    bytes += (outer[0].size - 1) * outer[0].stride;
  }
  visit_offsets(outer, tensor.storage_offset() * element,
                [&](int64_t offset) { visit(offset, bytes); });
}

// Calls visit(offset, bytes) for each run of elements in the range that differ in the two arrays.
template <class Visit>
void visit_changes(const std::byte* now, const std::byte* before, int64_t element, int64_t offset,
                   int64_t bytes, const Visit& visit) {
  const int64_t end = offset + bytes;
  const auto is_same = [&](int64_t at, int64_t size) {
    return std::memcmp(now + at, before + at, size) == 0;
  };
  while (offset < end) {
    const int64_t block_end = std::min(offset + kCopyCost, end);
    offset = is_same(offset, block_end - offset) ? block_end : offset;
    for (; offset < block_end; offset += element) {
      const int64_t first = offset;
      while (offset < end && !is_same(offset, element)) {
        offset += element;
      }
      visit(first, offset - first);
    }
  }
}

}  // namespace

int64_t download(const at::Tensor& on_device, const c10::Storage& host) {
  int64_t total = 0;
  const Stream& stream = current_stream(on_device.device());
  visit_ranges(on_device, kCopyCost, [&](int64_t offset, int64_t bytes) {
    stream.copy_now(PINION_COPY_TO_HOST, static_cast<std::byte*>(host.mutable_data()) + offset,
                    static_cast<const std::byte*>(on_device.storage().data()) + offset, bytes);
    total += bytes;
  });
  return total;
}

c10::Storage copy_of_download(const at::Tensor& on_device, const c10::Storage& host) {
  c10::Allocator* allocator = c10::GetCPUAllocator();
  c10::Storage copy =
      compat::make_storage(host.nbytes(), allocator->allocate(host.nbytes()), allocator, false);
  visit_ranges(on_device, kCopyCost, [&](int64_t offset, int64_t bytes) {
    std::memcpy(static_cast<std::byte*>(copy.mutable_data()) + offset,
                static_cast<const std::byte*>(host.data()) + offset, bytes);
  });
  return copy;
}

int64_t upload(const c10::Storage& host, const at::Tensor& on_device, const c10::Storage& before) {
  const auto element = static_cast<int64_t>(on_device.itemsize());
  const auto* now = static_cast<const std::byte*>(host.data());
  PiecewiseUpload pieces(runtime().device(on_device.device().index()),
                         current_stream(on_device.device()), on_device.storage().mutable_data(),
                         now, element);
  int64_t total = 0;
  const auto add = [&](int64_t offset, int64_t bytes) {
    pieces.add(offset, bytes);
    total += bytes;
  };
  visit_ranges(on_device, 0, [&](int64_t offset, int64_t bytes) {
    before ? visit_changes(now, static_cast<const std::byte*>(before.data()), element, offset,
                           bytes, add)
           : add(offset, bytes);
  });
  pieces.finish();
  return total;
}

}  // namespace pinion
