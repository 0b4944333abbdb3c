#include <pinion/hash_map.h>

#include <algorithm>

#include "ops/hash/build.h"
#include "ops/hash/lookup.h"
#include "ops/hash/map.h"
#include "ops/hash/relabel.h"
#include "ops/hash/saved.h"

namespace pinion {

HashMap::HashMap(const Keys& keys, int64_t capacity)
    : core_(hash::Map::create(
          {{.table = hash::build({keys.items.detach(), keys.text}, capacity, hash::fresh_seed()),
            .kind = keys.text ? hash::kStrKind : hash::kNumberKind},
           capacity})) {}

at::Tensor HashMap::find(const Keys& query) const {
  return hash::Lookup(core_->snapshot().table, query).find();
}

at::Tensor HashMap::contains(const Keys& query) const {
  return find(query).ge(0);
}

Keys HashMap::keys() const {
  return core_->contents().keys;
}

at::Tensor HashMap::insert(const Keys& keys) {
  return core_->insert(keys, hash::Growth::kAllowed);
}

at::Tensor HashMap::erase(const Keys& keys) {
  return core_->erase(keys, std::nullopt);
}

void HashMap::reserve(int64_t size) {
  core_->reserve(size);
}

at::Tensor HashMap::compact() {
  return core_->compact();
}

int64_t HashMap::size() const {
  return static_cast<int64_t>(core_->snapshot().table.header().size);
}

size_t HashMap::nbytes() const {
  size_t total = 0;
  for (const at::Tensor& part : core_->snapshot().table.parts()) {
    total += part.nbytes();
  }
  return total;
}

at::Device HashMap::device() const {
  return core_->snapshot().table.device();
}

at::ScalarType HashMap::key_dtype() const {
  return core_->snapshot().type().dtype;
}

std::string HashMap::key_kind() const {
  return core_->snapshot().kind;
}

HashMap HashMap::clone() const {
  return HashMap(core_->copy_to(device(), false));
}

HashMap HashMap::to(at::Device device, bool non_blocking) const {
  // Creating an empty tensor fills in the current index for a device that has none.
  const at::Device target = core_->snapshot().table.lines().new_empty({0}, device).device();
  return target == this->device() ? *this : HashMap(core_->copy_to(target, non_blocking));
}

HashMap HashMap::pin_memory() const {
  return is_pinned() ? *this : HashMap(core_->copy_pinned());
}

bool HashMap::is_pinned() const {
  return std::ranges::all_of(core_->snapshot().table.parts(),
                             [](const at::Tensor& part) { return part.is_pinned(); });
}

void HashMap::save(const std::filesystem::path& path,
                   const std::optional<std::string>& key_kind) const {
  saved::write(path, *core_, key_kind, {});
}

HashMap HashMap::load(const std::filesystem::path& path) {
  const saved::AnyTable table = saved::Reader::read(path);
  TORCH_CHECK_VALUE(std::holds_alternative<HashMap>(table), path,
                    " holds a HashTensor; use HashTensor::load()");
  return std::get<HashMap>(table);
}

void HashMap::save_file(const std::filesystem::path& path,
                        const std::optional<std::string>& key_kind) const {
  saved::Mapper::write(path, *core_, key_kind, std::nullopt);
}

HashMap HashMap::load_file(const std::filesystem::path& path, bool verify) {
  const saved::AnyTable table = saved::Mapper::read(path, verify);
  TORCH_CHECK_VALUE(std::holds_alternative<HashMap>(table), path,
                    " holds a HashTensor; use HashTensor::load_file()");
  return std::get<HashMap>(table);
}

}  // namespace pinion
