#include "ops/hash/map.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/InferenceMode.h>

#include <new>
#include <utility>

#include "backend/torch/process_state.h"
#include "ops/hash/build.h"
#include "ops/hash/contents.h"
#include "ops/hash/live_objects.h"
#include "ops/memory/file_mapping.h"
#include "ops/memory/huge_pages.h"

namespace pinion::hash {

// Shares an alias of each tensor, so the original memory stays valid for lookups in progress.
Table shared_copy(const Table& table, const Map::Share& share) {
  const c10::InferenceMode normal_tensors(false);
  return table.transformed([&](const at::Tensor& part) {
    at::Tensor alias =
        at::from_blob(part.mutable_data_ptr(), part.sizes(), [part](void*) {}, part.options());
    share(alias.storage());
    return alias;
  });
}

std::shared_ptr<Map> Map::create(const Exported& contents, bool borrowed) {
  watch_forks();
  const auto& [table, reserved, process_mutex] = contents;
  std::shared_ptr<Map> map = LiveObjects<Map>::adopt(new Map(table, reserved), &Map::id_);
  map->copy_on_write_ = map->sent_ = borrowed;
  map->attach(process_mutex);
  return map;
}

TypedTable Map::handle() const {
  const c10::InferenceMode normal_tensors(false);
  TypedTable handle = snapshot();
  handle.table = {at::scalar_tensor(id_, at::kLong), handle.table.keys().items.new_empty({0})};
  return handle;
}

std::shared_ptr<Map> Map::from_handle(at::TensorList parts) {
  if (parts.size() != 2 || parts[0].dim() != 0 || !parts[0].is_cpu()) {
    return nullptr;
  }
  std::shared_ptr<Map> map = LiveObjects<Map>::find(*parts[0].const_data_ptr<int64_t>());
  TORCH_CHECK(map != nullptr, "compiled code uses a HashMap that no longer exists");
  return map;
}

void Map::attach(const std::optional<at::Tensor>& process_mutex) {
  std::shared_ptr<ProcessMutex> mutex;
  if (process_mutex) {
    mutex = {static_cast<ProcessMutex*>(process_mutex->mutable_data_ptr()),
             [process_mutex](ProcessMutex*) {}};
  }
  lock_.set_process_mutex(std::move(mutex));
  process_mutex_ = process_mutex;
}

void Map::locked(const std::function<void()>& action) {
  const std::scoped_lock lock(lock_);
  action();
}

void Map::validate_once() {
  try {
    if (unvalidated_) {
      validate(snapshot());
    }
    unvalidated_ = false;
  } catch (const c10::ValueError& fault) {
    TORCH_CHECK_VALUE(false, "the file of this map is damaged: ", fault.what_without_backtrace());
  }
}

// apply(table) changes the table in place, or replaces it.
template <class Change>
auto Map::change(const Change& apply) {
  const std::scoped_lock lock(lock_);
  validate_once();
  const bool shares = share_ && lock_.owns_process_mutex();
  const TypedTable old = snapshot();
  TypedTable typed = old;
  if (!shares && (copy_on_write_ || process_mutex_)) {
    typed.table = old.table.clone();
  }
  auto result = apply(typed);
  check_mapped(old.table.lines());
  if (!typed.table.lines().is_same(old.table.lines())) {
    wait_for_writes(typed.table);
    if (shares) {
      typed.table = shared_copy(typed.table, share_);
    }
    table_.set(std::move(typed));
    attach(shares ? process_mutex_ : std::nullopt);
    copy_on_write_ = sent_ = false;
  }
  return result;
}

at::Tensor Map::insert(const Keys& keys, Growth growth) {
  return change([&](TypedTable& typed) { return hash::insert(typed.table, keys, growth); });
}

std::pair<at::Tensor, bool> Map::insert_column(const Column& keys) {
  return change([&](TypedTable& typed) {
    const KeyType before = typed.type();
    const Keys encoded = widen_for(keys, typed);
    return std::pair(hash::insert(typed.table, encoded, Growth::kAllowed), typed.type() != before);
  });
}

at::Tensor Map::erase(const Keys& keys, const std::optional<at::Tensor>& valid) {
  return change([&](const TypedTable& typed) { return hash::erase(typed.table, keys, valid); });
}

at::Tensor Map::erase_column(const Column& keys) {
  const std::scoped_lock lock(lock_);
  const auto [encoded, valid] = encode_query(keys, snapshot());
  return erase(encoded, valid.defined() ? std::optional(valid) : std::nullopt);
}

void Map::reserve(int64_t size) {
  const std::scoped_lock lock(lock_);
  reserved_ = change([&](TypedTable& typed) {
    hash::reserve(typed.table, size);
    return size;
  });
}

at::Tensor Map::compact() {
  return change([&](TypedTable& typed) { return hash::compact(typed.table, reserved_); });
}

Map::Contents Map::contents() {
  const std::scoped_lock lock(lock_);
  const TypedTable typed = snapshot();
  const at::Tensor rows = live_rows(typed.table);
  return {keys_at(typed.table, rows), rows, typed.type()};
}

std::shared_ptr<Map> Map::copy(const std::function<at::Tensor(const at::Tensor&)>& transform) {
  const std::scoped_lock lock(lock_);
  TypedTable typed = snapshot();
  typed.table = typed.table.transformed(transform);
  std::shared_ptr<Map> copied = create({typed, reserved_});
  copied->unvalidated_ = unvalidated_;
  return copied;
}

std::shared_ptr<Map> Map::copy_to(at::Device device, bool non_blocking) {
  const std::scoped_lock lock(lock_);
  // An asynchronous upload may read the table after this call, so nothing may change it in place.
  non_blocking &= !process_mutex_;
  copy_on_write_ |= non_blocking && snapshot().table.lines().is_pinned();
  return copy([&](const auto& part) { return copy_to_huge_pages(part, device, non_blocking); });
}

std::shared_ptr<Map> Map::copy_pinned() {
  return copy([](const at::Tensor& part) { return part.pin_memory(); });
}

void Map::share(const Share& share) {
  const std::scoped_lock lock(lock_);
  TypedTable typed = snapshot();
  if (process_mutex_ || !typed.table.device().is_cpu()) {
    return;
  }
  const at::Tensor mutex = at::empty({sizeof(ProcessMutex)}, at::kByte);
  share(mutex.storage());
  new (mutex.mutable_data_ptr()) ProcessMutex;
  typed.table = shared_copy(typed.table, share);
  table_.set(std::move(typed));
  attach(mutex);
  share_ = share;
}

Map::Exported Map::for_saving() {
  const std::scoped_lock lock(lock_);
  TypedTable typed = snapshot();
  if (const Header header = typed.table.header(); header.size != header.rows) {
    const at::Tensor rows = live_rows(typed.table);
    typed.table = rekeyed(typed.table, keys_at(typed.table, rows), rows);
  } else if (process_mutex_) {
    return copy_to(at::kCPU, false)->for_saving();
  } else {
    copy_on_write_ = true;
  }
  return {typed, reserved_};
}

Map::Exported Map::for_sending(const Share& share) {
  const std::scoped_lock lock(lock_);
  validate_once();
  TypedTable typed = snapshot();
  if (!process_mutex_ && !sent_ && typed.table.device().is_cpu()) {
    typed.table = shared_copy(typed.table, share);
    table_.set(typed);
  }
  copy_on_write_ = sent_ = true;
  return {typed, reserved_, process_mutex_};
}

}  // namespace pinion::hash
