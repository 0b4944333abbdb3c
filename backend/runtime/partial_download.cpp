#include "backend/runtime/partial_download.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "backend/runtime/transfers.h"

namespace pinion {
namespace {

// A larger read goes in batches, so that it leaves no large block cached in the pool.
constexpr uint64_t kScratchBytes = uint64_t{1} << 20U;

auto allocate_scratch(Device& device, const Stream& stream, size_t bytes) {
  const auto free = [&device](void* address) { device.pool().deallocate(address); };
  return std::unique_ptr<void, decltype(free)>(device.pool().allocate(bytes, &stream), free);
}

// Calls visit(first, count) for each run of positions whose rows are adjacent.
template <class Visit>
void for_each_run(std::span<const int64_t> indices, const Visit& visit) {
  for (size_t first = 0, end = 0; first < indices.size(); first = end) {
    end = first + 1;
    if (indices[first] >= 0) {
      while (end < indices.size() && indices[end] == indices[end - 1] + 1) {
        ++end;
      }
      visit(first, end - first);
    }
  }
}

PinionRows whole_rows(const PartialDownload::Array& array, const int64_t* indices, uint64_t count,
                      void* packed) {
  return {.struct_size = sizeof(PinionRows),
          .table = const_cast<void*>(array.address),
          .row_count = array.bytes / array.row_bytes,
          .row_bytes = array.row_bytes,
          .row_stride = array.row_bytes,
          .indices = indices,
          .count = count,
          .packed = packed};
}

}  // namespace

bool PartialDownload::affords(const Array& array, uint64_t runs, uint64_t rows) {
  // The first test keeps the multiplications in plan() from overflowing.
  return rows <= budget_ / (array.row_bytes + kRowCost) && plan(array, runs, rows).cost <= budget_;
}

bool PartialDownload::read(const Array& array, std::span<const int64_t> indices, void* to) {
  uint64_t runs = 0;
  for_each_run(indices, [&](size_t, size_t) { ++runs; });
  const Plan chosen = plan(array, runs, indices.size());
  if (chosen.cost > budget_) {
    return false;
  }
  if (chosen.through_scratch) {
    try {
      read_through_scratch(array, indices, static_cast<std::byte*>(to));
    } catch (const OutOfMemory&) {
      pool_has_scratch_ = false;
      return read(array, indices, to);
    }
  } else {
    read_directly(array, indices, static_cast<std::byte*>(to));
  }
  budget_ -= chosen.cost;
  return true;
}

PartialDownload::Plan PartialDownload::plan(const Array& array, uint64_t runs, uint64_t rows) {
  const uint64_t for_rows = rows * (array.row_bytes + kRowCost);
  const uint64_t direct = runs * kBlockingCopyCost;
  // A batch uploads its indices and downloads its rows.
  uint64_t batched = (1 + (rows * array.row_bytes / kScratchBytes)) * 2 * kBlockingCopyCost;
  // driver_gathers() costs a blocking copy, which is not worth it for few runs or a small budget.
  if (const uint64_t queued = stream_.driver().asynchronous() ? runs * kQueuedCopyCost : direct;
      queued <= kBlockingCopyCost || for_rows + batched > budget_ || !driver_gathers(array)) {
    batched += queued;
  }
  const bool through_scratch =
      pool_has_scratch_ && batched < direct && array.bytes >= array.row_bytes;
  return {.cost = for_rows + (through_scratch ? batched : direct),
          .through_scratch = through_scratch};
}

// A driver that has gather_rows may still decline, so test it with one index of -1.
bool PartialDownload::driver_gathers(const Array& array) {
  const Driver& driver = stream_.driver();
  if (!driver_gathers_ && driver.api().gather_rows != nullptr && array.bytes >= array.row_bytes &&
      pool_has_scratch_) {
    try {
      constexpr int64_t kSkip = -1;
      const auto scratch = allocate_scratch(device_, stream_, Pool::kAlignment + array.row_bytes);
      stream_.copy_now(PINION_COPY_TO_DEVICE, scratch.get(), &kSkip, sizeof(kSkip));
      const PinionRows rows = whole_rows(array, static_cast<const int64_t*>(scratch.get()), 1,
                                         static_cast<std::byte*>(scratch.get()) + Pool::kAlignment);
      driver_gathers_ = stream_.offer("gather_rows", driver.api().gather_rows, &rows);
    } catch (const OutOfMemory&) {
      pool_has_scratch_ = false;
    }
  }
  return driver_gathers_.value_or(false);
}

void PartialDownload::read_through_scratch(const Array& array, std::span<const int64_t> indices,
                                           std::byte* to) {
  const uint64_t row_bytes = array.row_bytes;
  const auto short_row = static_cast<int64_t>(array.bytes / row_bytes);
  const size_t batch_rows = std::clamp<size_t>(kScratchBytes / row_bytes, 1, indices.size());
  const auto scratch = allocate_scratch(device_, stream_, batch_rows * row_bytes);
  std::vector<int64_t> batch;
  for (size_t first = 0; first < indices.size(); first += batch.size()) {
    const auto part = indices.subspan(first, std::min(batch_rows, indices.size() - first));
    batch.assign(part.begin(), part.end());
    std::ranges::replace(batch, short_row, -1);
    move_rows(device_, stream_, RowMove::kGather,
              whole_rows(array, batch.data(), batch.size(), scratch.get()));
    stream_.copy_now(PINION_COPY_TO_HOST, to + (first * row_bytes), scratch.get(),
                     batch.size() * row_bytes);
  }
  // A gather moves only whole rows, and would read past the array's end.
  const std::byte* short_copy = nullptr;
  for (size_t i = 0; i < indices.size(); ++i) {
    if (std::byte* row = to + (i * row_bytes); indices[i] == short_row && short_copy != nullptr) {
      std::copy_n(short_copy, row_bytes, row);
    } else if (indices[i] == short_row) {
      read_directly(array, indices.subspan(i, 1), row);
      short_copy = row;
    }
  }
}

void PartialDownload::read_directly(const Array& array, std::span<const int64_t> indices,
                                    std::byte* to) const {
  for_each_run(indices, [&](size_t first, size_t count) {
    const uint64_t offset = indices[first] * array.row_bytes;
    stream_.copy_now(PINION_COPY_TO_HOST, to + (first * array.row_bytes),
                     static_cast<const std::byte*>(array.address) + offset,
                     std::min(count * array.row_bytes, array.bytes - offset));
  });
}

}  // namespace pinion
