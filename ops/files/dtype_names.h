// Dtypes by the names that Python gives them, such as "float32".
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/Exception.h>

#include <optional>
#include <string>

namespace pinion {

// Returns nothing for quantized dtypes, as their tensors need more than their elements.
inline std::optional<at::ScalarType> dtype_named(const std::string& name) {
  const auto& dtypes = c10::getStringToDtypeMap();
  const auto found = dtypes.find(name);
  if (found == dtypes.end() || c10::isQIntType(found->second)) {
    return std::nullopt;
  }
  return found->second;
}

// For a name from a file. Throws c10::ValueError, with a clause that names it.
inline at::ScalarType known_dtype(const std::string& name) {
  const std::optional<at::ScalarType> dtype = dtype_named(name);
  TORCH_CHECK_VALUE(dtype, "this PyTorch has no dtype '", name, "'");
  return *dtype;
}

inline std::string name_of(at::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

}  // namespace pinion
