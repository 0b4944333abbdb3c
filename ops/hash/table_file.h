// A table as a safetensors file, which is mapped rather than read.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "backend/runtime/internal_api.h"
#include "ops/hash/map.h"
#include "ops/hash/table.h"
#include "ops/hash/values.h"

namespace pinion::hash {

struct TableFile {
  TypedTable typed;
  int64_t reserved = 0;
  // Empty for a HashMap. `stored` is undefined for a HashTensor whose values are its row numbers.
  std::optional<Values> values{};

  // Lookups in a damaged table are safe, but changes are not, so its first change validates it.
  [[nodiscard]] PINION_INTERNAL std::shared_ptr<Map> map() const;
};

// If this throws, the file is unchanged.
PINION_INTERNAL void write_file(const std::filesystem::path& path, const TableFile& contents);

// Throws c10::ValueError if the header is damaged, and with `verify` if anything is. `name` is for
// messages.
PINION_INTERNAL TableFile read_file(int descriptor, const std::string& name, bool verify);

}  // namespace pinion::hash
