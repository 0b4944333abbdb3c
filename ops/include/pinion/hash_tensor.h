#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/hash_map.h>

#include <filesystem>
#include <optional>
#include <string>
#include <utility>

namespace pinion {

// A tensor whose rows are reached by key. Copies share its memory.
class PINION_API HashTensor {
 public:
  // Row i of `values` belongs to key i. The table is built on the values' device.
  HashTensor(const Keys& keys, const at::Tensor& values);

  // The rows of the queried keys, with gradients. A missing row is `fill`, by default NaN or -1;
  // for bool and unsigned values the default is to throw c10::IndexError.
  [[nodiscard]] at::Tensor get(const Keys& query,
                               const std::optional<at::Scalar>& fill = std::nullopt) const;
  // The same into `out`, which may be pinned. It has the result's shape, or is empty and gets it.
  void get_into(const at::Tensor& out, const Keys& query,
                const std::optional<at::Scalar>& fill = std::nullopt) const;

  [[nodiscard]] at::Tensor find(const Keys& query) const { return map_.find(query); }
  [[nodiscard]] Keys keys() const { return map_.keys(); }
  [[nodiscard]] const at::Tensor& values() const { return values_; }
  [[nodiscard]] int64_t size() const { return values_.size(0); }
  [[nodiscard]] at::ScalarType key_dtype() const { return map_.key_dtype(); }
  [[nodiscard]] std::string key_kind() const { return map_.key_kind(); }

  // These cover the table as well as the values.
  [[nodiscard]] HashTensor clone() const;
  [[nodiscard]] HashTensor detach() const;
  [[nodiscard]] HashTensor to(at::Device device, bool non_blocking = false) const;
  [[nodiscard]] HashTensor pin_memory() const;
  [[nodiscard]] bool is_pinned() const;

  // As for HashMap. One that Python saved without values gets its positions as values.
  void save(const std::filesystem::path& path,
            const std::optional<std::string>& key_kind = std::nullopt) const;
  [[nodiscard]] static HashTensor load(const std::filesystem::path& path);

 private:
  friend struct saved::Reader;

  HashTensor(HashMap map, at::Tensor values) : map_(std::move(map)), values_(std::move(values)) {}

  HashMap map_;
  at::Tensor values_;
};

}  // namespace pinion
