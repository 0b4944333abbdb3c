// The tensors and tables of one of Pinion's safetensors files, where they lie in memory.
//
// All of this throws std::invalid_argument, with a clause such as "it is cut short".
#pragma once

#include <pinion/hash_extension.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "backend/files/header.h"
#include "backend/files/mapping.h"

namespace pinion::safetensors {

// Of save_file()'s files and of published ones.
inline constexpr int64_t kFileVersion = 1;

// The format's name for the dtype that PyTorch names so. Null if it lacks that, or if only its
// newest readers have it. Such a dtype is stored as bytes, with one more dimension.
PINION_INTERNAL const char* code_of(std::string_view dtype);

struct Array {
  const std::byte* data = nullptr;
  std::vector<int64_t> shape{};  // not empty
  uint64_t element_bytes = 0;
  uint64_t bytes = 0;

  template <class T>
  [[nodiscard]] const T* as() const {
    return reinterpret_cast<const T*>(data);
  }
  [[nodiscard]] uint64_t rows() const { return shape[0]; }
};

class Contents {
 public:
  // Reads only the header. The bytes start at a cache line, and must outlive this.
  explicit Contents(std::string_view file);
  // With `verify`, it reads all of the file. It also advises the system how the pages will be used.
  PINION_INTERNAL Contents(const FileMapping& mapping, bool verify, const PinionThreads& threads);

  void verify(const PinionThreads& threads) const;

  [[nodiscard]] PINION_INTERNAL const std::string& text(const std::string& name) const;
  [[nodiscard]] PINION_INTERNAL int64_t count(const std::string& name) const;
  [[nodiscard]] bool has(const std::string& tensor) const { return entries_.contains(tensor); }
  // Of any number of dimensions, if that is 0.
  [[nodiscard]] Array array(const std::string& name, std::string_view dtype,
                            size_t dimensions = 0) const;

 private:
  std::string_view file_;
  Header header_;
  std::unordered_map<std::string, size_t> entries_;  // places in the header's
};

// Keys: numbers or ticks, or else the ends of strings.
struct StoredKeys {
  Array items;
  std::optional<Array> text;

  [[nodiscard]] PinionHashText texts() const;
};

StoredKeys read_keys(const Contents& file, const std::string& items, const std::string& text,
                     const std::string& kind, const std::string& dtype);

struct StoredRows {
  std::string dtype;  // of a lookup's result
  int64_t bits = 0;   // of a quantised element, or 0
  std::vector<int64_t> row_shape{};
  std::optional<Array> stored{};  // empty if the values are the row numbers
};

// Lookups in it are safe, however damaged its data is.
struct StoredTable {
  Array lines;
  StoredKeys keys;
  std::string kind;
  std::string key_dtype;
  std::optional<StoredRows> rows{};  // empty for a HashMap
};

// The names of its tensors and metadata start with `prefix`.
StoredTable read_table(const Contents& file, const std::string& prefix, bool has_rows);
// The one table of a file from save_file().
PINION_INTERNAL StoredTable read_saved_table(const Contents& file);

}  // namespace pinion::safetensors
