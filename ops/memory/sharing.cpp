#include "ops/memory/sharing.h"

#include <cstring>
#include <shared_mutex>

#include "backend/runtime/table_locks.h"
#include "ops/memory/file_mapping.h"

namespace pinion {

void move_storage(const c10::Storage& storage, const c10::Storage& shared) {
  const auto moved = [&] {
    return storage.data_ptr().get_deleter() == shared.data_ptr().get_deleter();
  };
  if (const std::shared_lock reading(memory_gate()); !moved() && storage.nbytes() > 0) {
    check_mapped_address(storage.data());
    std::memcpy(shared.mutable_data(), storage.data(), storage.nbytes());
    check_mapped_address(storage.data());
  }
  if (const std::scoped_lock moving(memory_gate()); !moved()) {
    // `shared` takes the old memory, which is then freed outside the gate.
    shared.set_data_ptr_noswap(storage.set_data_ptr(std::move(shared.mutable_data_ptr())));
    storage.unsafeGetStorageImpl()->set_allocator(shared.allocator());
  }
}

}  // namespace pinion
