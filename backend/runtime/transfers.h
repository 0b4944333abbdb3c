// The driver's optional ways to move data on one device, with their defaults. All are queued on
// the stream.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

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

}  // namespace pinion
