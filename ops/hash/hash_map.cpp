#include <pinion/hash_map.h>

#include <algorithm>
#include <utility>

#include "ops/hash/build.h"
#include "ops/hash/contents.h"
#include "ops/hash/key_kinds.h"
#include "ops/hash/lookup.h"
#include "ops/hash/map_state.h"
#include "ops/hash/relabel.h"
#include "ops/hash/saved.h"
#include "ops/hash/updates.h"
#include "ops/memory/huge_pages.h"

namespace pinion {

namespace {

using hash::MapState;
using hash::Table;

std::shared_ptr<MapState> build_state(const Keys& keys, int64_t capacity) {
  const Table table = hash::build({keys.items.detach(), keys.text}, capacity, hash::fresh_seed());
  return std::make_shared<MapState>(
      saved::Map{.parts = table.parts(),
                 .kind = keys.text ? hash::kStrKind : hash::kNumberKind,
                 .reserved = capacity});
}

template <class Transform>
std::shared_ptr<MapState> transformed(MapState& state, const Transform& transform) {
  const auto lock = state.lock_writers();
  saved::Map copy = state.contents();
  std::ranges::transform(copy.parts, copy.parts.begin(), transform);
  return std::make_shared<MapState>(std::move(copy));
}

}  // namespace

HashMap::HashMap(const Keys& keys, int64_t capacity) : HashMap(build_state(keys, capacity)) {}

at::Tensor HashMap::find(const Keys& query) const {
  const Table table(state_->parts());
  return hash::Lookup(table, query).find();
}

at::Tensor HashMap::contains(const Keys& query) const {
  return find(query).ge(0);
}

Keys HashMap::keys() const {
  const auto lock = state_->lock_writers();
  const Table table(state_->parts());
  return hash::keys_at(table, hash::live_rows(table));
}

at::Tensor HashMap::insert(const Keys& keys) {
  const auto lock = state_->lock_writers();
  const hash::Inserted result = hash::insert(Table(state_->parts()), keys, hash::Growth::kAllowed);
  state_->replace(result.table.parts());
  return result.rows;
}

at::Tensor HashMap::erase(const Keys& keys) {
  const auto lock = state_->lock_writers();
  return hash::erase(Table(state_->parts()), keys, std::nullopt);
}

void HashMap::reserve(int64_t size) {
  const auto lock = state_->lock_writers();
  state_->replace(hash::reserve(Table(state_->parts()), size).parts());
  state_->reserved() = size;
}

at::Tensor HashMap::compact() {
  const auto lock = state_->lock_writers();
  const hash::Compacted result = hash::compact(Table(state_->parts()), state_->reserved());
  state_->replace(result.table.parts());
  return result.old_rows;
}

int64_t HashMap::size() const {
  return static_cast<int64_t>(Table(state_->parts()).header().size);
}

size_t HashMap::nbytes() const {
  size_t total = 0;
  for (const at::Tensor& part : state_->parts()) {
    total += part.nbytes();
  }
  return total;
}

at::Device HashMap::device() const {
  return state_->parts()[0].device();
}

at::ScalarType HashMap::key_dtype() const {
  return state_->parts()[1].scalar_type();
}

std::string HashMap::key_kind() const {
  return state_->kind();
}

HashMap HashMap::clone() const {
  return HashMap(transformed(*state_, [](const at::Tensor& part) {
    return copy_to_huge_pages(part, part.device(), false);
  }));
}

HashMap HashMap::to(at::Device device, bool non_blocking) const {
  // Asking a tensor resolves a device that has no index.
  if (state_->parts()[0].new_empty({0}, device).device() == this->device()) {
    return *this;
  }
  return HashMap(transformed(*state_, [&](const at::Tensor& part) {
    return copy_to_huge_pages(part, device, non_blocking);
  }));
}

HashMap HashMap::pin_memory() const {
  const auto pin = [](const at::Tensor& part) { return part.pin_memory(); };
  return is_pinned() ? *this : HashMap(transformed(*state_, pin));
}

bool HashMap::is_pinned() const {
  return std::ranges::all_of(state_->parts(),
                             [](const at::Tensor& part) { return part.is_pinned(); });
}

void HashMap::save(const std::filesystem::path& path,
                   const std::optional<std::string>& key_kind) const {
  const auto lock = state_->lock_writers();
  saved::write(path, {.map = state_->contents(key_kind)});
}

HashMap HashMap::load(const std::filesystem::path& path) {
  saved::Contents contents = saved::read(path);
  TORCH_CHECK_VALUE(!contents.values.defined(), path,
                    " holds a HashTensor; use HashTensor::load()");
  return HashMap(std::make_shared<MapState>(std::move(contents.map)));
}

}  // namespace pinion
