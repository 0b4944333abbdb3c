// The core of a growing map. The Python class, the C++ classes and the C API all wrap it.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "backend/runtime/internal_api.h"
#include "backend/runtime/table_locks.h"
#include "ops/hash/columns.h"
#include "ops/hash/table.h"
#include "ops/hash/updates.h"

namespace pinion::hash {

// Any member may be called from any thread, even during a fork. Changes run one at a time, and one
// that throws has changed nothing. A change writes in place only where lookups cannot notice;
// otherwise it publishes a new table, and lookups in progress finish on the old one.
class Map {
 public:
  // Moves a storage into shared memory. Only torch.multiprocessing knows how to allocate that.
  using Share = std::function<void(const at::Storage&)>;
  struct Exported {
    TypedTable table;
    int64_t reserved = 0;                       // the size last given to reserve()
    std::optional<at::Tensor> process_mutex{};  // a ProcessMutex, if the map is shared for writing
  };
  struct Contents {
    Keys keys;  // those that are not erased
    at::Tensor rows;
    KeyType type;
  };

  // With `borrowed`, others read the table too, so the first change copies it.
  PINION_INTERNAL static std::shared_ptr<Map> create(const Exported& contents,
                                                     bool borrowed = false);

  // For a table that may be damaged. The next change validates it, and may throw c10::ValueError.
  void validate_before_change() { unvalidated_ = true; }

  // Compiled graphs take a handle in place of the table's tensors, which may be replaced. It has
  // the map's id as its lines, and an empty tensor of the map's device and dtype as its keys.
  [[nodiscard]] PINION_INTERNAL TypedTable handle() const;
  // Null if these tensors are a table rather than a handle.
  static std::shared_ptr<Map> from_handle(at::TensorList parts);

  // The current table, for lookups, which need no lock. Later in-place changes are visible in it.
  [[nodiscard]] TypedTable snapshot() const { return *table_.get(); }
  // Runs the action with no change by another thread or process in between.
  PINION_INTERNAL void locked(const std::function<void()>& action);

  at::Tensor insert(const Keys& keys, Growth growth);
  // Widens the key type if the keys need that and it is not fixed. Also returns whether it did.
  PINION_INTERNAL std::pair<at::Tensor, bool> insert_column(const Column& keys);
  at::Tensor erase(const Keys& keys, const std::optional<at::Tensor>& valid);
  PINION_INTERNAL at::Tensor erase_column(const Column& keys);
  PINION_INTERNAL void reserve(int64_t size);
  PINION_INTERNAL at::Tensor compact();

  PINION_INTERNAL Contents contents();
  // A new map, whose tensors are transform(tensor).
  std::shared_ptr<Map> copy(const std::function<at::Tensor(const at::Tensor&)>& transform);
  PINION_INTERNAL std::shared_ptr<Map> copy_to(at::Device device, bool non_blocking);
  PINION_INTERNAL std::shared_ptr<Map> copy_pinned();

  // Keeps the table in shared memory from now on. Other processes see this one's changes.
  PINION_INTERNAL void share(const Share& share);
  // A table that no later change alters, and that has no trace of any erased key.
  PINION_INTERNAL Exported for_saving();
  // A table in shared memory. Later changes are visible in it only if share() was called.
  PINION_INTERNAL Exported for_sending(const Share& share);

 private:
  Map(TypedTable table, int64_t reserved) : table_(std::move(table)), reserved_(reserved) {}

  template <class Change>
  auto change(const Change& apply);
  void validate_once();
  void attach(const std::optional<at::Tensor>& process_mutex);

  int64_t id_ = 0;
  Published<TypedTable> table_;

  ChangeLock lock_;  // guards the members below
  int64_t reserved_;
  bool unvalidated_ = false;
  bool copy_on_write_ = false;
  bool sent_ = false;  // the table is in shared memory, and no process changes it
  std::optional<at::Tensor> process_mutex_;
  Share share_;  // set in the process that shared the table
};

Table shared_copy(const Table& table, const Map::Share& share);

}  // namespace pinion::hash
