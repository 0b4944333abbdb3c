// Fills and row moves.
#include <array>

#include "backend/drivers/cuda/functions.h"
#include "backend/drivers/cuda/kernel_parts.h"

namespace pinion::drivers::cuda {
namespace {

// An item is an aligned block of 16 bytes, of which the first and last may be cut short.
struct Fill {
  std::byte* to;
  uint64_t skipped;  // of the first block
  uint64_t bytes;
  Bytes16 pattern;  // as it lies in a block

  PINION_HOST_DEVICE void operator()(uint64_t block) const {
    const uint64_t first = (block * sizeof(Bytes16)) - skipped;  // wraps round before `to`
    if (first < bytes && bytes - first >= sizeof(Bytes16)) {
      at<Bytes16>(to + first) = pattern;
      return;
    }
    for (uint64_t i = 0; i < sizeof(Bytes16); ++i) {
      if (first + i < bytes) {
        store_unit(to + (first + i), pattern_at(pattern, i), 1);
      }
    }
  }
};

struct MoveRow {
  PinionRows rows;
  RowLanes lanes;
  bool gather;

  PINION_HOST_DEVICE void operator()(uint64_t item) const {
    const uint64_t row = lanes.row_of(item);
    if (const int64_t index = rows.indices[row]; index >= 0) {
      std::byte* in_table = static_cast<std::byte*>(rows.table) + (index * rows.row_stride);
      std::byte* packed = static_cast<std::byte*>(rows.packed) + (row * rows.row_bytes);
      lanes.write(item, gather ? packed : in_table, gather ? in_table : packed);
    }
  }
};

PinionStatus fill(int32_t device, PinionStream* stream, void* to, size_t bytes,
                  const uint8_t* pattern) {
  return on_stream(device, stream, [&](cudaStream_t queue) {
    std::array<uint8_t, sizeof(Bytes16)> turned{};
    const uint64_t skipped = bits_of(to) % turned.size();
    for (size_t i = 0; i < turned.size(); ++i) {
      turned[(skipped + i) % turned.size()] = pattern[i];
    }
    launch(queue, (skipped + bytes + turned.size() - 1) / turned.size(),
           Fill{static_cast<std::byte*>(to), skipped, bytes, as_pattern(turned.data())});
  });
}

template <bool kGather>
PinionStatus move_rows(int32_t device, PinionStream* stream, const PinionRows* rows) {
  return on_stream(device, stream, [&](cudaStream_t queue) {
    const RowLanes lanes(rows->row_bytes,
                         bits_of(rows->table) | bits_of(rows->packed) | rows->row_stride);
    launch(queue, lanes.items(rows->count), MoveRow{*rows, lanes, kGather});
  });
}

}  // namespace

void add_move_kernels(PinionDriver& driver) {
  driver.fill = fill;
  driver.gather_rows = move_rows<true>;
  driver.scatter_rows = move_rows<false>;
}

}  // namespace pinion::drivers::cuda
