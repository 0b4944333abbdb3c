#pragma once

#include <c10/util/Exception.h>

#include <cstdint>
#include <memory>
#include <unordered_map>

#include "backend/runtime/table_locks.h"
#include "ops/hash/relabel.h"

namespace pinion::hash {

// A registry of weak references by id, so that compiled graphs can refer to an object by number.
template <class T>
class LiveObjects {
 public:
  // Takes ownership, and stores the object's number in `id`.
  static std::shared_ptr<T> adopt(T* object, int64_t T::* id) {
    // Random, so that a number from another process finds nothing here.
    const auto number = object->*id = static_cast<int64_t>(fresh_seed());
    std::shared_ptr<T> owned(object, [number](T* dead) {
      const std::unique_ptr<T> freed_after_unlocking(dead);
      const std::scoped_lock lock(fork_safe_mutex());
      objects->erase(number);
    });
    const std::scoped_lock lock(fork_safe_mutex());
    const bool is_new = objects->emplace(number, owned).second;
    TORCH_INTERNAL_ASSERT(is_new);
    return owned;
  }

  // Null if it no longer exists.
  static std::shared_ptr<T> find(int64_t number) {
    const std::scoped_lock lock(fork_safe_mutex());
    const auto found = objects->find(number);
    return found != objects->end() ? found->second.lock() : nullptr;
  }

 private:
  // fork_safe_mutex() guards it. It is never destroyed, as objects may outlive static destructors.
  static inline auto* const objects = new std::unordered_map<int64_t, std::weak_ptr<T>>;
};

}  // namespace pinion::hash
