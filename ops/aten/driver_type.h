#pragma once

#include <c10/core/ScalarType.h>
#include <pinion/driver.h>

#include <optional>

namespace pinion {

// The driver interface's name for a dtype, if it has one.
inline std::optional<PinionType> driver_type(c10::ScalarType type) {
  switch (type) {
    case c10::kBool:
      return PINION_TYPE_BOOL;
    case c10::kByte:
      return PINION_TYPE_UINT8;
    case c10::kChar:
      return PINION_TYPE_INT8;
    case c10::kShort:
      return PINION_TYPE_INT16;
    case c10::kInt:
      return PINION_TYPE_INT32;
    case c10::kLong:
      return PINION_TYPE_INT64;
    case c10::kHalf:
      return PINION_TYPE_FLOAT16;
    case c10::kBFloat16:
      return PINION_TYPE_BFLOAT16;
    case c10::kFloat:
      return PINION_TYPE_FLOAT32;
    case c10::kDouble:
      return PINION_TYPE_FLOAT64;
    default:
      return std::nullopt;
  }
}

}  // namespace pinion
