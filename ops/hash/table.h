// The tensors that make up a table, all on one device.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "backend/hash/layout.h"
#include "backend/runtime/internal_api.h"
#include "ops/hash/key_types.h"
#include "ops/hash/numbers.h"

namespace pinion::hash {

class Table {
 public:
  // PyTorch compiles a separate graph for sizes 0 and 1.
  static constexpr int64_t kLeastCapacity = 2;
  // Set aside for each spare row of a table of strings.
  static constexpr int64_t kSpareTextBytes = 16;

  // Checks nothing.
  Table(at::Tensor lines, Keys keys) : lines_(std::move(lines)), keys_(std::move(keys)) {}
  // From the list that the operators take: the lines, the keys, and for strings their text. Checks
  // their shapes, but not their contents.
  explicit Table(at::TensorList parts);

  // Throws c10::ValueError if no table can have this many rows.
  static void check_capacity(int64_t capacity);
  // A table of `capacity` rows, with a copy of `keys` and uninitialised lines. Its memory is on
  // `like`'s device, and is pinned if `like` is.
  static Table holding(const Keys& keys, int64_t capacity, int64_t text_capacity,
                       const at::Tensor& like);

  // A table whose tensors are transform(tensor).
  [[nodiscard]] Table transformed(
      const std::function<at::Tensor(const at::Tensor&)>& transform) const;
  // A private copy on the same device, which is pinned if this table is.
  [[nodiscard]] Table clone() const;

  [[nodiscard]] std::vector<at::Tensor> parts() const;
  // int64. Each row is a cache line: the header or a bucket, as in backend/hash/layout.h.
  [[nodiscard]] const at::Tensor& lines() const { return lines_; }
  // One element for every row, including the erased and the unused ones.
  [[nodiscard]] const Keys& keys() const { return keys_; }
  // The keys of the first `rows` rows.
  [[nodiscard]] Keys keys(int64_t rows) const;

  [[nodiscard]] at::Device device() const { return lines_.device(); }
  [[nodiscard]] uint64_t bucket_count() const { return lines_.size(0) - 1; }
  [[nodiscard]] int64_t capacity() const { return keys_.count(); }
  [[nodiscard]] int64_t text_capacity() const { return keys_.text ? keys_.text->numel() : 0; }
  // On a device, this waits for the current stream. It throws if the table's file was overwritten.
  [[nodiscard]] PINION_INTERNAL Header header() const;

  // Checks the query against the table, and returns it contiguous. The query must be on the CPU or
  // on the table's device. With Use::kRead, it may also be on a GPU that reads a pinned table.
  enum class Use : uint8_t { kRead, kChange };
  [[nodiscard]] Keys checked(const Keys& query, Use use) const;
  // The words of checked keys, on the keys' device.
  [[nodiscard]] Converted words(const Keys& query) const;

 private:
  at::Tensor lines_;
  Keys keys_;
};

struct TypedTable {
  Table table;
  std::string kind;
  bool fixed = false;  // the user chose the type, so no key may widen it

  [[nodiscard]] KeyType type() const { return {kind, table.keys().items.scalar_type()}; }
};

// Throws if the tensor's storage is too small for it, as after FSDP has freed a parameter.
void check_storage(const at::Tensor& tensor, const char* name);

}  // namespace pinion::hash
