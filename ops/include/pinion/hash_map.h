#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>

namespace pinion {

namespace hash {
class Map;
}
namespace saved {
struct Reader;
struct Mapper;
}  // namespace saved

// Maps numbers or strings to rows, numbered in insertion order. Copies of a HashMap share one map,
// as copies of a tensor share data. Queries have any shape, and may be on the CPU wherever the map
// is. Any member may be called from several threads at once. A call that throws changes nothing.
class PINION_API HashMap {
 public:
  // Builds on the keys' device, reserving `capacity` keys. A duplicate key throws c10::ValueError.
  explicit HashMap(const Keys& keys, int64_t capacity = 0);

  // int64 rows, -1 for a miss.
  [[nodiscard]] at::Tensor find(const Keys& query) const;
  [[nodiscard]] at::Tensor contains(const Keys& query) const;
  // A copy, in row order. Strings are on the CPU.
  [[nodiscard]] Keys keys() const;

  // Returns the keys' rows, adding those that are new. They must fit the map's dtype exactly.
  at::Tensor insert(const Keys& keys);
  // Returns a mask of the keys that were present. Other keys keep their rows.
  at::Tensor erase(const Keys& keys);
  // Reserves capacity for `size` keys in total.
  void reserve(int64_t size);
  // Numbers the rows without gaps again, and returns each key's old row.
  at::Tensor compact();

  [[nodiscard]] int64_t size() const;
  [[nodiscard]] size_t nbytes() const;
  [[nodiscard]] at::Device device() const;
  // The dtype of number keys; int64 for other keys.
  [[nodiscard]] at::ScalarType key_dtype() const;
  // How Python interprets the keys: "number", "str", "bytes", "uuid", or a time with its unit, such
  // as "datetime64[ns]". In C++, times are int64 ticks and UUIDs are 16-byte strings. A map that is
  // constructed in C++ has "number" or "str".
  [[nodiscard]] std::string key_kind() const;

  // None rebuilds the table. to() and pin_memory() return this map if it needs no copy.
  [[nodiscard]] HashMap clone() const;
  [[nodiscard]] HashMap to(at::Device device, bool non_blocking = false) const;
  [[nodiscard]] HashMap pin_memory() const;
  [[nodiscard]] bool is_pinned() const;

  // The file is that of Python's torch.save(). Both throw c10::ValueError if a key is not of its
  // kind, and load() also if the file is damaged or holds anything else. A map is loaded on the
  // CPU. If save() throws, the file is as it was.
  void save(const std::filesystem::path& path,
            const std::optional<std::string>& key_kind = std::nullopt) const;
  [[nodiscard]] static HashMap load(const std::filesystem::path& path);

  // The file is safetensors, as from Python's save_file(). load_file() maps it, and rebuilds
  // nothing. It throws c10::ValueError if the header is damaged, and with `verify` if anything is.
  void save_file(const std::filesystem::path& path,
                 const std::optional<std::string>& key_kind = std::nullopt) const;
  [[nodiscard]] static HashMap load_file(const std::filesystem::path& path, bool verify = true);

 private:
  friend class HashTensor;
  friend struct saved::Reader;
  friend struct saved::Mapper;

  explicit HashMap(std::shared_ptr<hash::Map> core) : core_(std::move(core)) {}

  std::shared_ptr<hash::Map> core_;
};

}  // namespace pinion
