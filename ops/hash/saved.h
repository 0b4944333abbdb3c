// Saves and loads the C++ classes in the Python classes' formats: torch.save() and save_file().
#pragma once

#include <pinion/hash_map.h>
#include <pinion/hash_tensor.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <variant>

#include "ops/hash/values.h"

namespace pinion::saved {

inline constexpr int64_t kVersion = 1;

using AnyTable = std::variant<HashMap, HashTensor>;

// write() and read() both check every key. With `values` the file holds a HashTensor. If write()
// throws, the file is unchanged.
void write(const std::filesystem::path& path, hash::Map& map,
           const std::optional<std::string>& kind, const at::Tensor& values);

struct Reader {
  static AnyTable read(const std::filesystem::path& path);
};

// The same for the files of table_file.h.
struct Mapper {
  static void write(const std::filesystem::path& path, hash::Map& map,
                    const std::optional<std::string>& kind,
                    const std::optional<hash::Values>& values);
  static AnyTable read(const std::filesystem::path& path, bool verify);
};

}  // namespace pinion::saved
