#include <pinion/hash_tensor.h>

#include <utility>

#include "ops/hash/map.h"
#include "ops/hash/ops.h"
#include "ops/hash/saved.h"

namespace pinion {

HashTensor::HashTensor(const Keys& keys, const at::Tensor& values)
    : map_(HashMap(keys.text ? keys : keys.to(values.device())).to(values.device())),
      values_(values) {
  TORCH_CHECK_VALUE(values.dim() >= 1 && values.size(0) == map_.size(), "HashTensor: ", map_.size(),
                    " keys need as many rows of values, not the shape ", values.sizes());
}

at::Tensor HashTensor::get(const Keys& query, const std::optional<at::Scalar>& fill) const {
  return std::get<0>(ops::hash_gather(map_.core_->snapshot().table.parts(), query.items, query.text,
                                      std::nullopt, values_, fill, /*sparse_grad=*/false));
}

void HashTensor::get_into(const at::Tensor& out, const Keys& query,
                          const std::optional<at::Scalar>& fill) const {
  ops::hash_gather_into(map_.core_->snapshot().table.parts(), query.items, query.text, std::nullopt,
                        values_, fill, out);
}

HashTensor HashTensor::clone() const {
  return {map_.clone(), values_.clone()};
}

HashTensor HashTensor::detach() const {
  return {map_, values_.detach()};
}

HashTensor HashTensor::to(at::Device device, bool non_blocking) const {
  return {map_.to(device, non_blocking), values_.to(device, values_.scalar_type(), non_blocking)};
}

HashTensor HashTensor::pin_memory() const {
  return {map_.pin_memory(), values_.pin_memory()};
}

bool HashTensor::is_pinned() const {
  return map_.is_pinned() && values_.is_pinned();
}

void HashTensor::save(const std::filesystem::path& path,
                      const std::optional<std::string>& key_kind) const {
  saved::write(path, *map_.core_, key_kind, values_);
}

HashTensor HashTensor::load(const std::filesystem::path& path) {
  const saved::AnyTable table = saved::Reader::read(path);
  TORCH_CHECK_VALUE(std::holds_alternative<HashTensor>(table), path,
                    " holds a HashMap; use HashMap::load()");
  return std::get<HashTensor>(table);
}

}  // namespace pinion
