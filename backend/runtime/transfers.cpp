#include "backend/runtime/transfers.h"

#include <algorithm>
#include <array>
#include <memory>

namespace pinion {
namespace {

// Null if the device is full.
auto try_allocate(Device& device, const Stream& stream, size_t bytes) {
  const auto free = [&device](void* address) { device.pool().deallocate(address); };
  using Owned = std::unique_ptr<void, decltype(free)>;
  try {
    return Owned(device.pool().allocate(bytes, &stream), free);
  } catch (const OutOfMemory&) {
    return Owned(nullptr, free);
  }
}

}  // namespace

void move_rows_by_copies(const Stream& stream, RowMove move, const PinionRows& rows) {
  const bool adjacent = rows.row_stride == rows.row_bytes;
  for (uint64_t first = 0, end = 0; first < rows.count; first = end) {
    end = first + 1;
    if (rows.indices[first] < 0) {
      continue;
    }
    while (adjacent && end < rows.count && rows.indices[end] == rows.indices[end - 1] + 1) {
      ++end;
    }
    std::byte* in_table =
        static_cast<std::byte*>(rows.table) + (rows.indices[first] * rows.row_stride);
    std::byte* packed = static_cast<std::byte*>(rows.packed) + (first * rows.row_bytes);
    const bool gather = move == RowMove::kGather;
    stream.copy(PINION_COPY_ON_DEVICE, gather ? packed : in_table, gather ? in_table : packed,
                (end - first) * rows.row_bytes);
  }
}

void fill(const Stream& stream, void* to, size_t bytes, FillPattern pattern) {
  if (bytes == 0 || stream.offer("fill", stream.driver().api().fill, to, bytes, pattern.data())) {
    return;
  }
  std::array<uint8_t, 4096> seed;
  for (size_t i = 0; i < seed.size(); ++i) {
    seed[i] = pattern[i % pattern.size()];
  }
  stream.copy_now(PINION_COPY_TO_DEVICE, to, seed.data(), std::min(bytes, seed.size()));
  for (size_t done = seed.size(); done < bytes; done *= 2) {
    stream.copy(PINION_COPY_ON_DEVICE, static_cast<std::byte*>(to) + done, to,
                std::min(done, bytes - done));
  }
}

bool try_copy_strided(const Stream& stream, const PinionStridedCopy& copy) {
  return stream.offer("copy_strided", stream.driver().api().copy_strided, &copy);
}

void move_rows(Device& device, const Stream& stream, RowMove move, const PinionRows& rows) {
  if (rows.count == 0 || rows.row_bytes == 0 || rows.row_count == 0) {
    return;
  }
  const Driver& driver = stream.driver();
  const bool gather = move == RowMove::kGather;
  if (const auto native = gather ? driver.api().gather_rows : driver.api().scatter_rows) {
    const size_t bytes = rows.count * sizeof(int64_t);
    const auto indices = try_allocate(device, stream, bytes);
    if (!indices) {  // so that undoing a change needs no memory
      move_rows_by_copies(stream, move, rows);
      return;
    }
    stream.copy_now(PINION_COPY_TO_DEVICE, indices.get(), rows.indices, bytes);
    PinionRows on_device = rows;
    on_device.indices = static_cast<const int64_t*>(indices.get());
    if (stream.offer(gather ? "gather_rows" : "scatter_rows", native, &on_device)) {
      return;
    }
  }
  move_rows_by_copies(stream, move, rows);
}

void PiecewiseUpload::add(size_t offset, size_t bytes) {
  constexpr size_t kShortElements = 256;
  constexpr size_t kMostPackedElements = size_t{1} << 18U;
  if (bytes > kShortElements * element_) {
    stream_.copy_now(PINION_COPY_TO_DEVICE, to_ + offset, from_ + offset, bytes);
  } else if (bytes > 0) {
    short_ranges_.emplace_back(offset, bytes);
    short_bytes_ += bytes;
  }
  if (short_bytes_ >= kMostPackedElements * element_) {
    finish();
  }
}

bool PiecewiseUpload::scatter() {
  constexpr size_t kFewestRanges = 4;
  if (short_ranges_.size() < kFewestRanges || stream_.driver().api().scatter_rows == nullptr) {
    return false;
  }
  const auto on_device = try_allocate(device_, stream_, short_bytes_);
  if (!on_device) {
    return false;
  }
  std::vector<std::byte> packed(short_bytes_);
  std::vector<int64_t> indices;
  indices.reserve(short_bytes_ / element_);
  for (const auto& [offset, bytes] : short_ranges_) {
    std::copy_n(from_ + offset, bytes, packed.data() + (indices.size() * element_));
    for (size_t index = offset / element_; index * element_ < offset + bytes; ++index) {
      indices.push_back(static_cast<int64_t>(index));
    }
  }
  stream_.copy_now(PINION_COPY_TO_DEVICE, on_device.get(), packed.data(), packed.size());
  move_rows(device_, stream_, RowMove::kScatter,
            {.struct_size = sizeof(PinionRows),
             .table = to_,
             .row_count = static_cast<uint64_t>(std::ranges::max(indices)) + 1,
             .row_bytes = element_,
             .row_stride = element_,
             .indices = indices.data(),
             .count = indices.size(),
             .packed = on_device.get()});
  stream_.synchronize();
  return true;
}

void PiecewiseUpload::finish() {
  if (!scatter()) {
    for (const auto& [offset, bytes] : short_ranges_) {
      stream_.copy_now(PINION_COPY_TO_DEVICE, to_ + offset, from_ + offset, bytes);
    }
  }
  short_ranges_.clear();
  short_bytes_ = 0;
}

}  // namespace pinion
