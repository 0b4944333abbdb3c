#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/hash_map.h>

#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace pinion {

namespace hash {
struct Values;
}

// A tensor whose rows are reached by key. Copies share its memory.
class PINION_API HashTensor {
 public:
  // Row i of `values` belongs to key i. The table is built on the values' device.
  HashTensor(const Keys& keys, const at::Tensor& values);

  // The rows of the queried keys, with gradients. A missing row is `fill`, by default NaN or -1;
  // for bool and unsigned values the default is to throw c10::IndexError.
  [[nodiscard]] at::Tensor get(const Keys& query,
                               const std::optional<at::Scalar>& fill = std::nullopt) const;
  // get() into `out`, which may be pinned. It has the result's shape, or is empty and is resized.
  void get_into(const at::Tensor& out, const Keys& query,
                const std::optional<at::Scalar>& fill = std::nullopt) const;

  [[nodiscard]] at::Tensor find(const Keys& query) const { return map_.find(query); }
  [[nodiscard]] Keys keys() const { return map_.keys(); }
  // Throws c10::ValueError for a quantised table, whose values exist only as results of get().
  [[nodiscard]] const at::Tensor& values() const;
  // Both describe the results of get().
  [[nodiscard]] at::ScalarType dtype() const { return bits_ != 0 ? dtype_ : values_.scalar_type(); }
  [[nodiscard]] at::IntArrayRef row_shape() const {
    return bits_ != 0 ? row_shape_ : values_.sizes().slice(1);
  }
  [[nodiscard]] at::Device device() const { return values_.device(); }
  [[nodiscard]] int64_t size() const { return values_.size(0); }
  [[nodiscard]] at::ScalarType key_dtype() const { return map_.key_dtype(); }
  [[nodiscard]] std::string key_kind() const { return map_.key_kind(); }

  // A read-only table with 8 or 4 bits an element, and a scale and an offset for each row. Throws
  // c10::ValueError for a row that is not finite. It is saved with save_file(), and not save().
  [[nodiscard]] HashTensor quantize(int64_t bits = 8) const;

  // These apply to the hash table as well as the values.
  [[nodiscard]] HashTensor clone() const;
  [[nodiscard]] HashTensor detach() const;
  [[nodiscard]] HashTensor to(at::Device device, bool non_blocking = false) const;
  [[nodiscard]] HashTensor pin_memory() const;
  [[nodiscard]] bool is_pinned() const;

  // As for HashMap. A table that Python saved without values loads with its row numbers as values.
  void save(const std::filesystem::path& path,
            const std::optional<std::string>& key_kind = std::nullopt) const;
  [[nodiscard]] static HashTensor load(const std::filesystem::path& path);
  void save_file(const std::filesystem::path& path,
                 const std::optional<std::string>& key_kind = std::nullopt) const;
  [[nodiscard]] static HashTensor load_file(const std::filesystem::path& path, bool verify = true);

 private:
  friend struct saved::Reader;
  friend struct saved::Mapper;

  HashTensor(HashMap map, at::Tensor values) : map_(std::move(map)), values_(std::move(values)) {}

  HashTensor(HashMap map, const hash::Values& values);

  [[nodiscard]] hash::Values described(const at::Tensor& stored) const;

  HashMap map_;
  at::Tensor values_;
  // Unless `bits_` is 0, `values_` has quantised rows of this dtype and shape.
  int64_t bits_ = 0;
  at::ScalarType dtype_ = at::kFloat;
  std::vector<int64_t> row_shape_;
};

}  // namespace pinion
