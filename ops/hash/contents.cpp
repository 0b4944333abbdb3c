#include "ops/hash/contents.h"

#include <ATen/ops/arange.h>

#include <algorithm>

#include "backend/hash/cpu_kernels.h"
#include "ops/hash/key_types.h"
#include "ops/hash/lookup.h"
#include "ops/hash/texts.h"
#include "ops/memory/file_mapping.h"

namespace pinion::hash {
namespace {

Keys used_keys(const Table& table) {
  const Keys keys = table.keys(static_cast<int64_t>(table.header().rows));
  return keys.text ? keys.to(at::kCPU) : keys;
}

// A row is live if a lookup of its key returns that row.
at::Tensor find_live_rows(const Table& table) {
  const at::Tensor found = Lookup(table, used_keys(table)).find().cpu();
  return found.eq(at::arange(found.numel())).nonzero().view(-1);
}

bool has_ordered_ends(const Table& table) {
  const auto* ends = table.keys().items.const_data_ptr<int64_t>();
  const uint64_t rows = table.header().rows;
  return rows == 0 || (ends[0] >= 0 && ends[rows - 1] <= table.text_capacity() &&
                       std::is_sorted(ends, ends + rows));
}

void check_live_keys(const Table& table, const at::Tensor& rows, std::string_view kind) {
  // Every number and every byte string is a valid key, so those kinds need no check per key.
  if (kind == kNumberKind || kind == kBytesKind) {
    check_kind(table.keys(0), kind);
  } else {
    const Keys used = used_keys(table);
    check_kind(rows.numel() == used.count() ? used : used.take(rows), kind);
  }
}

}  // namespace

at::Tensor live_rows(const Table& table) {
  const Header header = table.header();
  return header.size == header.rows ? at::arange(static_cast<int64_t>(header.rows))
                                    : find_live_rows(table);
}

Keys keys_at(const Table& table, const at::Tensor& rows) {
  const std::shared_lock reading(memory_gate());
  Keys keys = used_keys(table).take(rows);
  check_mapped(table.lines());
  return keys;
}

void check_kind(const TypedTable& typed) {
  check_live_keys(typed.table, live_rows(typed.table), typed.kind);
}

void validate(const TypedTable& typed) {
  const std::vector<at::Tensor> parts = typed.table.parts();
  check_key_dtype(typed.type().dtype);
  for (const at::Tensor& part : parts) {
    const auto is_alias = [&](const at::Tensor& other) { return other.is_alias_of(part); };
    TORCH_CHECK_VALUE(std::ranges::count_if(parts, is_alias) == 1, "its tensors share memory");
  }
  if (typed.table.device().is_meta()) {  // there is only a type to check
    const auto none = [](const at::Tensor& part) { return part.new_empty({0}, at::kCPU); };
    check_kind(typed.table.transformed(none).keys(), typed.kind);
    return;
  }
  const Table table(typed.table.transformed(&at::Tensor::cpu).parts());  // checks the shapes
  const char* fault =
      cpu_audit(table.lines().const_data_ptr(), table.bucket_count(), table.capacity());
  TORCH_CHECK_VALUE(fault == nullptr, fault);
  TORCH_CHECK_VALUE(!table.keys().text || has_ordered_ends(table), "its strings are out of order");
  // If live rows and live slots are equal in number, each slot is found by exactly one row's key.
  const at::Tensor rows = find_live_rows(table);
  TORCH_CHECK_VALUE(std::cmp_equal(rows.numel(), table.header().size),
                    "its slots do not match its keys");
  check_live_keys(table, rows, typed.kind);
}

}  // namespace pinion::hash
