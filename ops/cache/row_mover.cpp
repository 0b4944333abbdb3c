#include "ops/cache/row_mover.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/zeros.h>
#include <pinion/pinning.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "backend/torch/compat.h"
#include "ops/memory/huge_pages.h"
#include "ops/memory/launch_context.h"

namespace pinion::cache {
namespace {

// PyTorch's kernels copy one element at a time, so the widest dtype that fits a row is fastest.
at::Tensor as_wide_elements(const at::Tensor& bytes) {
  constexpr std::array kBySize{at::kChar, at::kShort, at::kInt, at::kLong, at::kComplexDouble};
  return bytes.view(kBySize.at(std::countr_zero(static_cast<uint64_t>(bytes.size(1)) | 16U)));
}

}  // namespace

at::Tensor staging_memory(at::IntArrayRef size, at::Device device) {
  return device.type() == kDeviceType
             ? pinned_empty(size, at::kByte)
             : at::empty(size, at::dtype(at::kByte).pinned_memory(device.is_cuda()));
}

RowMover::List RowMover::list(std::span<const int64_t> rows) {
  const List list{.start = std::ssize(numbers_), .count = std::ssize(rows)};
  numbers_.resize(numbers_.size() + rows.size());
  std::ranges::transform(rows, numbers_.begin() + list.start,
                         [](int64_t row) { return std::max<int64_t>(row, 0); });
  return list;
}

// Where most queries hit, row numbers of 8 bytes would be a large part of the upload. So they go in
// as few bytes as the largest needs, and the device widens them.
int64_t RowMover::send() {
  const LaunchContext launch(device_);
  const bool only_by_driver = launch.driver() != nullptr && !launch.cpu_addressable();
  const PinionDriver* api = only_by_driver ? &launch.driver()->api() : nullptr;
  if (numbers_.empty() ||
      (api != nullptr && api->gather_rows == nullptr && api->scatter_rows == nullptr)) {
    return 0;
  }
  constexpr int64_t kWhole = sizeof(int64_t);
  const auto largest = static_cast<uint64_t>(std::ranges::max(numbers_)) | 1U;
  const bool narrows = api != nullptr && api->copy_strided != nullptr;
  const int64_t width = narrows ? static_cast<int64_t>(std::bit_width(largest) + 7) / 8 : kWhole;
  const int64_t count = std::ssize(numbers_);
  const at::Tensor staged = staging_memory({(count * width) + kWhole}, device_);
  auto* next = staged.mutable_data_ptr<uint8_t>();
  for (const int64_t number : numbers_) {
    std::memcpy(next, &number, kWhole);  // the next number overwrites the unused high bytes
    next += width;
  }
  at::Tensor bytes =
      staged.narrow(0, 0, count * width).to(device_, at::kByte, true).view({-1, width});
  if (narrows) {
    const at::Tensor wide = at::zeros({count, kWhole}, bytes.options());
    wide.narrow(1, 0, width).copy_(bytes);
    bytes = wide;
  }
  sent_ = bytes.view(-1).view(at::kLong);
  return count * width;
}

at::Tensor RowMover::gather(const at::Tensor& from, List rows) const {
  at::Tensor packed = empty_on_huge_pages({rows.count, from.size(1)}, from.options());
  move(RowMove::kGather, from, rows, packed);
  return packed;
}

void RowMover::scatter(const at::Tensor& to, List rows, const at::Tensor& packed) const {
  move(RowMove::kScatter, to, rows, packed);
}

void RowMover::move(RowMove direction, const at::Tensor& table, List rows,
                    const at::Tensor& packed) const {
  if (packed.numel() == 0) {
    return;
  }
  const bool gathers = direction == RowMove::kGather;
  const auto by_pytorch = [&] {
    const at::Tensor index = sent_.narrow(0, rows.start, rows.count);
    at::Tensor wide = as_wide_elements(packed);
    gathers ? at::index_select_out(wide, as_wide_elements(table), 0, index)
            : as_wide_elements(table).index_copy_(0, index, wide);
  };
  LaunchContext launch(device_, "CachedHashTensor");
  if (launch.driver() == nullptr) {
    by_pytorch();
    return;
  }
  PinionRows request{
      .struct_size = sizeof(PinionRows),
      .table = gathers ? const_cast<void*>(launch.read(table)) : launch.write(table),
      .row_count = static_cast<uint64_t>(table.size(0)),
      .row_bytes = static_cast<uint64_t>(table.size(1)),
      .row_stride = static_cast<uint64_t>(table.size(1)),
      .indices = sent_.defined() ? sent_.const_data_ptr<int64_t>() + rows.start : nullptr,
      .count = static_cast<uint64_t>(rows.count),
      .packed = gathers ? launch.write(packed) : const_cast<void*>(launch.read(packed))};
  const PinionDriver& api = launch.driver()->api();
  if (!launch.run(gathers ? "gather_rows" : "scatter_rows",
                  gathers ? api.gather_rows : api.scatter_rows, request, by_pytorch)) {
    request.indices = numbers_.data() + rows.start;
    move_rows_by_copies(launch.stream(), direction, request);
  }
}

}  // namespace pinion::cache
