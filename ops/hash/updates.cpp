#include "ops/hash/updates.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <cstddef>
#include <span>

#include "backend/hash/cpu_kernels.h"
#include "backend/torch/threads.h"
#include "ops/hash/build.h"
#include "ops/hash/contents.h"
#include "ops/hash/launch.h"
#include "ops/hash/lookup.h"
#include "ops/hash/relabel.h"
#include "ops/memory/huge_pages.h"

namespace pinion::hash {
namespace {

// What an insert must know on the host.
struct Misses {
  int64_t used;          // the table's rows so far
  at::Tensor rows;       // of every key, flat, on the device where plan() runs
  at::Tensor positions;  // of the misses; undefined if every key is a miss
};

// Downloads the row count and the miss count together, as each download waits for the GPU.
Misses misses_on_gpu(const Table& table, const at::Tensor& rows) {
  constexpr auto kRowsWord = static_cast<int64_t>(offsetof(Header, rows) / sizeof(int64_t));
  const at::Tensor missing = rows.lt(0);
  const at::Tensor counts = at::stack({table.lines()[0][kRowsWord], missing.sum()}).cpu();
  const int64_t count = counts.const_data_ptr<int64_t>()[1];
  Misses misses{.used = counts.const_data_ptr<int64_t>()[0], .rows = rows, .positions = {}};
  if (count == 0) {
    misses.positions = rows.narrow(0, 0, 0);
  } else if (count < rows.numel()) {
    misses.positions = missing.nonzero_static(count).view(-1);
  }
  return misses;
}

Misses find_misses(const Table& table, const Keys& keys, const at::Tensor& found) {
  if (!keys.text && !working_device(found.device()).is_cpu()) {
    return misses_on_gpu(table, found.view(-1));
  }
  const at::Tensor rows = found.cpu().view(-1);
  const std::span numbers(rows.const_data_ptr<int64_t>(), rows.numel());
  const bool all = !numbers.empty() && std::ranges::count(numbers, -1) == rows.numel();
  return {.used = static_cast<int64_t>(table.header().rows),
          .rows = rows,
          .positions = all ? at::Tensor() : rows.lt(0).nonzero().view(-1)};
}

// The row of every key after the insert, and the keys to add; nothing if there are none.
std::optional<Relabelled> plan(const Keys& keys, const Misses& misses) {
  const auto& [first_row, rows, positions] = misses;
  const at::Device device = rows.device();
  if (!positions.defined()) {
    Relabelled added = relabel(keys.to(device));
    added.rows.add_(first_row);
    return added;
  }
  if (positions.numel() == 0) {
    return std::nullopt;
  }
  const Relabelled added = relabel(keys.to(device).take(positions));
  return Relabelled{
      .distinct = added.distinct,
      .rows = rows.scatter_(0, positions, added.rows.add_(first_row)).view(keys.items.sizes())};
}

// The table must be on the CPU, have no tombstones, and have capacity for all these number keys.
at::Tensor insert_in_one_pass(const Table& table, const Keys& keys, uint64_t used) {
  const at::Tensor words = table.words(keys).values;
  at::Tensor rows = empty_on_huge_pages(words.sizes(), at::kLong);
  const auto item_bytes = static_cast<uint64_t>(keys.items.itemsize());
  cpu_insert({.table = table.lines().mutable_data_ptr(),
              .bucket_count = table.bucket_count(),
              .keys = static_cast<const uint64_t*>(words.const_data_ptr()),
              .count = static_cast<uint64_t>(keys.count()),
              .rows = rows.mutable_data_ptr<int64_t>(),
              .items = keys.items.const_data_ptr(),
              .added = static_cast<std::byte*>(table.keys().items.mutable_data_ptr()) +
                       (used * item_bytes),
              .item_bytes = item_bytes},
             torch_threads());
  return rows;
}

// Whether the first few keys already prove that more than `spare` are new.
bool prefix_overflows(const Table& table, const Keys& keys, int64_t spare) {
  const int64_t length = spare + (spare / 4) + 1024;
  if (2 * length > keys.count()) {
    return false;
  }
  const Keys prefix = keys.items.view(-1).narrow(0, 0, length);
  const auto planned = plan(prefix, find_misses(table, prefix, Lookup(table, prefix).find()));
  return planned && planned->distinct.count() > spare;
}

// Inserts without a plan if the capacity that the table needs is known. Otherwise returns an
// undefined tensor.
at::Tensor insert_directly(Table& table, const Keys& keys, Growth growth) {
  if (!table.device().is_cpu() || keys.text) {
    return {};
  }
  const Header header = table.header();
  const int64_t spare = table.capacity() - static_cast<int64_t>(header.rows);
  if (header.size != header.rows) {
    return {};
  }
  if (keys.count() <= spare) {
    return insert_in_one_pass(table, keys, header.rows);
  }
  const int64_t doubled = std::min<int64_t>(2 * table.capacity(), kMaxKeys);
  if (growth == Growth::kRefused || keys.count() > spare + doubled - table.capacity() ||
      !prefix_overflows(table, keys, spare)) {
    return {};
  }
  const Table larger = enlarged(table, doubled, 0);
  at::Tensor rows = insert_in_one_pass(larger, keys, header.rows);
  table = larger;
  return rows;
}

}  // namespace

int64_t grown(int64_t capacity, int64_t needed, int64_t limit) {
  return needed <= capacity ? capacity : std::max(needed, std::min(2 * capacity, limit));
}

at::Tensor insert(Table& table, const Keys& keys, Growth growth) {
  // Keys need no autograd. Skipping it also allows in-place changes to an inference-mode table.
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  Table::check_capacity(keys.count());
  Keys own = table.checked(keys, Table::Use::kChange);
  if (!own.text) {
    own.items = cast_keys(own.items, table.keys().items.scalar_type());
  }
  if (at::Tensor rows = insert_directly(table, own, growth); rows.defined()) {
    return rows;
  }
  at::Tensor found = Lookup(table, own).find();
  const Misses misses = find_misses(table, own, found);
  const int64_t used = misses.used;
  const std::optional<Relabelled> planned = plan(own, misses);
  if (!planned) {
    return found;
  }

  const Keys& added = planned->distinct;
  const int64_t row_end = used + added.count();
  const int64_t text_used =
      added.text && used > 0 ? table.keys().items[used - 1].item<int64_t>() : 0;
  const int64_t text_added = added.text ? added.items[-1].item<int64_t>() : 0;
  const bool fits = row_end <= table.capacity() && text_used + text_added <= table.text_capacity();
  TORCH_CHECK(fits || growth == Growth::kAllowed, "insert: ", added.count(),
              " new keys do not fit a table that has used ", used, " of its ", table.capacity(),
              " rows, and it cannot grow in compiled code. Call reserve() first");
  const Table target =
      fits ? table
           : enlarged(table, grown(table.capacity(), row_end, kMaxKeys),
                      grown(table.text_capacity(), text_used + text_added, INT64_MAX));

  // Nothing reads these rows until the append, which comes last as it cannot be undone.
  const Keys& stored = target.keys();
  stored.items.narrow(0, used, added.count())
      .copy_(added.text ? added.items.add(text_used) : added.items);
  if (added.text && stored.text) {
    stored.text->narrow(0, text_used, text_added).copy_(added.text->narrow(0, 0, text_added));
  }
  at::Tensor rows = planned->rows.to(table.device());
  launch_append(target, target.words(added).values, {}, row_end);
  table = target;
  return rows;
}

at::Tensor erase(const Table& table, const Keys& keys, const std::optional<at::Tensor>& valid) {
  const Lookup lookup(table, table.checked(keys, Table::Use::kChange), valid);
  const at::Tensor rows = lookup.find();
  at::Tensor present = rows.ge(0);
  if (rows.numel() > 0) {
    launch_erase(table, lookup.words(), rows);
  }
  return present;
}

void reserve(Table& table, int64_t size) {
  Table::check_capacity(size);
  const Header header = table.header();
  const int64_t capacity = size + static_cast<int64_t>(header.rows - header.size);
  if (const int64_t added = capacity - table.capacity(); added > 0) {
    table = enlarged(table, capacity, table.text_capacity() + (added * Table::kSpareTextBytes));
  }
}

at::Tensor compact(Table& table, int64_t capacity) {
  const at::Tensor rows = live_rows(table);
  at::Tensor old_rows = rows.to(table.device());
  table = build_like(table, keys_at(table, rows), capacity);
  return old_rows;
}

}  // namespace pinion::hash
