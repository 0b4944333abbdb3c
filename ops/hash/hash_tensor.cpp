#include <pinion/hash_tensor.h>

#include <utility>

#include "ops/hash/map.h"
#include "ops/hash/ops.h"
#include "ops/hash/quantized.h"
#include "ops/hash/saved.h"
#include "ops/memory/huge_pages.h"

namespace pinion {

HashTensor::HashTensor(const Keys& keys, const at::Tensor& values)
    : map_(HashMap(keys.text ? keys : keys.to(values.device())).to(values.device())),
      values_(values) {
  TORCH_CHECK_VALUE(values.dim() >= 1 && values.size(0) == map_.size(), "HashTensor: ", map_.size(),
                    " keys need as many rows of values, not the shape ", values.sizes());
}

HashTensor::HashTensor(HashMap map, const hash::Values& values)
    : map_(std::move(map)),
      values_(values.stored),
      bits_(values.bits),
      dtype_(values.dtype),
      row_shape_(values.row_shape) {}

hash::Values HashTensor::described(const at::Tensor& stored) const {
  return {stored, dtype(), bits_, row_shape().vec()};
}

const at::Tensor& HashTensor::values() const {
  TORCH_CHECK_VALUE(bits_ == 0, "a quantised table has no tensor of values; use get(keys())");
  return values_;
}

at::Tensor HashTensor::get(const Keys& query, const std::optional<at::Scalar>& fill) const {
  if (bits_ != 0) {
    at::Tensor out = empty_on_huge_pages(
        described(values_).shape_for(query.items.sizes()),
        at::dtype(dtype_).device(query.items.is_cpu() ? device() : query.items.device()));
    get_into(out, query, fill);
    return out;
  }
  return std::get<0>(ops::hash_gather(map_.core_->snapshot().table.parts(), query.items, query.text,
                                      std::nullopt, values_, fill, /*sparse_grad=*/false));
}

void HashTensor::get_into(const at::Tensor& out, const Keys& query,
                          const std::optional<at::Scalar>& fill) const {
  const std::vector<at::Tensor> table = map_.core_->snapshot().table.parts();
  if (bits_ != 0) {
    ops::hash_gather_quantized_into(table, query.items, query.text, std::nullopt, values_, dtype_,
                                    bits_, row_shape_, fill, out);
  } else {
    ops::hash_gather_into(table, query.items, query.text, std::nullopt, values_, fill, out);
  }
}

HashTensor HashTensor::quantize(int64_t bits) const {
  return {map_, hash::quantize(described(values_), bits,
                               [&](int64_t row) { return keys().describe(row); })};
}

HashTensor HashTensor::clone() const {
  return {map_.clone(), described(values_.clone())};
}

HashTensor HashTensor::detach() const {
  return {map_, described(values_.detach())};
}

HashTensor HashTensor::to(at::Device device, bool non_blocking) const {
  return {map_.to(device, non_blocking),
          described(values_.to(device, values_.scalar_type(), non_blocking))};
}

HashTensor HashTensor::pin_memory() const {
  return {map_.pin_memory(), described(values_.pin_memory())};
}

bool HashTensor::is_pinned() const {
  return map_.is_pinned() && values_.is_pinned();
}

void HashTensor::save(const std::filesystem::path& path,
                      const std::optional<std::string>& key_kind) const {
  TORCH_CHECK_VALUE(bits_ == 0, "save() cannot write a quantised table; use save_file()");
  saved::write(path, *map_.core_, key_kind, values_);
}

HashTensor HashTensor::load(const std::filesystem::path& path) {
  const saved::AnyTable table = saved::Reader::read(path);
  TORCH_CHECK_VALUE(std::holds_alternative<HashTensor>(table), path,
                    " holds a HashMap; use HashMap::load()");
  return std::get<HashTensor>(table);
}

void HashTensor::save_file(const std::filesystem::path& path,
                           const std::optional<std::string>& key_kind) const {
  saved::Mapper::write(path, *map_.core_, key_kind, described(values_));
}

HashTensor HashTensor::load_file(const std::filesystem::path& path, bool verify) {
  const saved::AnyTable table = saved::Mapper::read(path, verify);
  TORCH_CHECK_VALUE(std::holds_alternative<HashTensor>(table), path,
                    " holds a HashMap; use HashMap::load_file()");
  return std::get<HashTensor>(table);
}

}  // namespace pinion
