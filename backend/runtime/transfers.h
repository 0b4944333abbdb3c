// The driver's optional ways to move data on one device, with their defaults. All are queued on
// the stream.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "backend/runtime/device.h"
#include "backend/runtime/stream.h"

namespace pinion {

using FillPattern = std::span<const uint8_t, 16>;

// Byte i becomes pattern[i % 16].
void fill(const Stream& stream, void* to, size_t bytes, FillPattern pattern);

// Returns false, having done nothing, if the driver cannot do this copy.
bool try_copy_strided(const Stream& stream, const PinionStridedCopy& copy);

enum class RowMove : uint8_t { kGather, kScatter };

// Unlike the driver's functions, this takes `rows.indices` in host memory.
void move_rows(Device& device, const Stream& stream, RowMove move, const PinionRows& rows);
// The default for move_rows(): one copy for each run of adjacent rows.
void move_rows_by_copies(const Stream& stream, RowMove move, const PinionRows& rows);

// Copies ranges of a host array to the same offsets of a device array, and writes nothing between
// them. Short ranges are packed, copied together and scattered, if the driver can do that.
class PiecewiseUpload {
 public:
  PiecewiseUpload(Device& device, const Stream& stream, void* to, const void* from, size_t element)
      : device_(device),
        stream_(stream),
        to_(static_cast<std::byte*>(to)),
        from_(static_cast<const std::byte*>(from)),
        element_(element) {}

  // Both are multiples of the element's size.
  void add(size_t offset, size_t bytes);
  // Returns once all ranges are on the device.
  void finish();

 private:
  bool scatter();

  Device& device_;
  const Stream& stream_;
  std::byte* to_;
  const std::byte* from_;
  size_t element_;
  std::vector<std::pair<size_t, size_t>> short_ranges_;  // offsets and sizes
  size_t short_bytes_ = 0;
};

}  // namespace pinion
