#include "ops/hash/hash_map.h"

#include <random>
#include <utility>

#include "ops/hash/ops.h"

namespace pinion {
namespace {

// Not from PyTorch's generator: building a table must not change a seeded program's numbers.
int64_t fresh_seed() {
  std::random_device source;
  return std::uniform_int_distribution<int64_t>()(source);
}

}  // namespace

HashMap::HashMap(const at::Tensor& keys)
    : table_(ops::hash_build(keys, fresh_seed())),
      keys_(ops::hash_copy(keys, keys.device(), false)) {}

HashMap::HashMap(at::Tensor table, at::Tensor keys)
    : table_(std::move(table)), keys_(std::move(keys)) {}

at::Tensor HashMap::find(const at::Tensor& query) const {
  return ops::hash_find(table_, keys_, query, std::nullopt);
}

at::Tensor HashMap::contains(const at::Tensor& query) const {
  return find(query).ge(0);
}

at::Tensor HashMap::keys() const {
  return keys_.clone();
}

HashMap HashMap::clone() const {
  return {ops::hash_copy(table_, device(), false), ops::hash_copy(keys_, device(), false)};
}

HashMap HashMap::to(at::Device device, bool non_blocking) const {
  // Asking a tensor resolves a device that has no index.
  if (table_.new_empty({0}, device).device() == this->device()) {
    return *this;
  }
  return {ops::hash_copy(table_, device, non_blocking),
          ops::hash_copy(keys_, device, non_blocking)};
}

HashMap HashMap::pin_memory() const {
  return {table_.pin_memory(), keys_.pin_memory()};
}

bool HashMap::is_pinned() const {
  return table_.is_pinned() && keys_.is_pinned();
}

}  // namespace pinion
