#include "ops/embedding/index.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "backend/torch/compat.h"
#include "backend/torch/process_state.h"
#include "ops/aten/rows.h"
#include "ops/embedding/kernels.h"
#include "ops/embedding/vectors.h"
#include "ops/hash/build.h"
#include "ops/hash/launch.h"
#include "ops/hash/lookup.h"
#include "ops/hash/relabel.h"
#include "ops/memory/huge_pages.h"

namespace pinion::embedding {
namespace {

// An older driver may rely on a row never passing to another key.
at::Device bucket_device(at::Device device, const Keys& keys) {
  const bool searches = device.is_cuda() || (device.type() == kDeviceType && is_opaque(device) &&
                                             runtime().hash_extension() != nullptr &&
                                             runtime().driver().api().abi_minor >= 2);
  return searches && !keys.text ? device : at::kCPU;
}

int64_t text_bytes(const Keys& keys) {
  return keys.text && keys.count() > 0 ? span_of(keys.items).back() : 0;
}

hash::Table empty_table(const Keys& like, at::Device device, int64_t slots, Index::Spare spare) {
  hash::check_key_dtype(like.items.scalar_type());
  const auto buckets = static_cast<int64_t>(hash::bucket_count_for(slots));
  const int64_t rows = std::min(slots, spare.max_rows);
  Keys keys = empty_on_huge_pages({like.text ? 2 * rows : rows}, like.items.scalar_type());
  if (like.text) {
    keys.text = empty_on_huge_pages({text_bytes(like) + spare.text_bytes}, at::kByte);
  }
  return {empty_on_huge_pages({1 + buckets, hash::kLineBytes / sizeof(int64_t)},
                              at::device(bucket_device(device, like)).dtype(at::kLong)),
          keys};
}

}  // namespace

Index::Index(const Keys& keys, std::string kind, at::Device device, Spare spare)
    : kind_(std::move(kind)),
      device_(device),
      table_(empty_table(keys, device, keys.count() + spare.keys, spare)),
      rows_(keys.count()),
      slots_(rows_ + spare.keys),
      taken_slots_(keys.text ? 0 : rows_) {
  if (keys.text) {
    const Keys none = keys.take(at::arange(0));
    hash::launch_build(table_, none.items, hash::fresh_seed());
    change({none, none.items}, {keys, at::arange(rows_)}, rows_);
    return;
  }
  as_bits(table_.keys(rows_).items).copy_(as_bits(keys.items));
  if (hash::launch_build(table_, table_.words(keys).values, hash::fresh_seed()) >= 0) {
    hash::require_distinct(keys);
  }
}

Index Index::with_capacity(const Keys& keys, const std::string& kind, at::Device device,
                           const Keys& added, int64_t spare, int64_t max_rows) {
  const int64_t text = text_bytes(keys) + text_bytes(added);
  const double each =
      static_cast<double>(text) / static_cast<double>(keys.count() + added.count() + 1);
  return {keys,
          kind,
          device,
          {.keys = std::min(std::max(added.count(), spare), int64_t{hash::kMaxKeys} - keys.count()),
           .text_bytes =
               std::max(text_bytes(added), static_cast<int64_t>(each * static_cast<double>(spare))),
           .max_rows = max_rows}};
}

int64_t Index::nbytes() const {
  return static_cast<int64_t>(table_.lines().nbytes() + table_.keys().items.nbytes()) +
         table_.text_capacity();
}

bool Index::fits(const Keys& added, int64_t rows) const {
  return rows * (table_.keys().text ? 2 : 1) <= table_.capacity() &&
         taken_slots_ + added.count() <= slots_ &&
         text_used_ + text_bytes(added) <= table_.text_capacity();
}

at::Tensor Index::find(const hash::Query& query) const {
  return find_all(std::array{this}, {query})[0];
}

std::vector<at::Tensor> Index::find_all(std::span<const Index* const> indices,
                                        std::vector<hash::Query> queries) {
  std::vector<const hash::Table*> tables(indices.size());
  std::ranges::transform(indices, tables.begin(), [](const Index* each) { return &each->table_; });
  std::vector<at::Tensor> rows = hash::Lookup::find_all(tables, std::move(queries));
  for (size_t i = 0; i < rows.size(); ++i) {
    if (tables[i]->keys().text) {
      std::ranges::for_each(span_of(rows[i]), [](int64_t& row) { row = row < 0 ? -1 : row / 2; });
    }
  }
  return rows;
}

std::vector<std::string_view> Index::strings(const at::Tensor& rows) const {
  const Keys& stored = table_.keys();
  const std::span bounds = span_of(stored.items);
  const auto* text =
      stored.text ? static_cast<const char*>(stored.text->const_data_ptr()) : nullptr;
  std::vector<std::string_view> strings;
  strings.reserve(rows.numel());
  for (const int64_t row : span_of(rows)) {
    strings.emplace_back(text + bounds[2 * row], text + bounds[(2 * row) + 1]);
  }
  return strings;
}

Keys Index::keys(const at::Tensor& rows) const {
  return table_.keys().text ? Keys(strings(rows)) : table_.keys().take(rows);
}

Keys Index::keys() const {
  return table_.keys().text ? keys(at::arange(rows_)) : table_.keys(rows_);
}

void Index::update_buckets(const Entries& entries, bool adds, int64_t rows) const {
  if (entries.keys.count() == 0) {
    return;
  }
  const bool is_text = entries.keys.text.has_value();
  const at::Tensor words = table_.words(entries.keys).values;
  const at::Tensor own = is_text ? entries.rows.mul(2).add_(1) : entries.rows;
  adds ? hash::launch_append(table_, words, own, rows) : hash::launch_erase(table_, words, own);
  if (is_text) {  // lookups ignore rows beyond this count, which an append limits to the slots
    static_cast<hash::Header*>(table_.lines().mutable_data_ptr())->rows = table_.capacity();
  }
}

bool Index::can_rebuild(int64_t rows, int64_t slots) const {
  return !table_.keys().text && rows <= table_.capacity() && std::max(rows, slots) <= slots_ &&
         table_.device() == bucket_device(device_, table_.keys());
}

void Index::change(const Entries& removed, const Entries& added, int64_t rows) {
  const bool rebuilds = !fits(added.keys, rows);
  try {
    if (rebuilds) {
      write_rows(table_.keys().items, added.rows, added.keys.items);
      hash::launch_build(table_, table_.words(table_.keys(rows)).values, hash::fresh_seed());
      taken_slots_ = rows_ = rows;
      return;
    }
    update_buckets(added, true, rows);
    update_buckets(removed, false, rows);
  } catch (...) {
    if (rebuilds) {
      write_rows(table_.keys().items, removed.rows, removed.keys.items);
    }
    if (rebuilds || !table_.device().is_cpu()) {  // its buckets may be half changed
      const at::Device device = device_;
      *this = Index(keys(), kind_, at::kCPU);
      device_ = device;  // the next key finds no capacity, and moves them back to it
    }
    throw;
  }
  const Keys& stored = table_.keys();
  if (stored.text && added.keys.text) {
    const std::span bounds = span_of(stored.items);
    std::copy_n(added.keys.text->const_data_ptr<uint8_t>(), text_bytes(added.keys),
                stored.text->mutable_data_ptr<uint8_t>() + text_used_);
    const int64_t start = text_used_;
    for (const int64_t* end = span_of(added.keys.items).data();
         const int64_t row : span_of(added.rows)) {
      bounds[2 * row] = text_used_;
      bounds[(2 * row) + 1] = text_used_ = start + *end++;
    }
  } else if (added.keys.count() > 0) {
    write_rows(stored.items, added.rows, added.keys.items);
  }
  taken_slots_ += added.keys.count();
  rows_ = rows;
}

Index Index::changed(const Entries& added, int64_t rows, int64_t spare, int64_t max_rows) const {
  const int64_t kept = std::min(rows, rows_);
  Keys keys = table_.keys(0);
  if (added.keys.text) {
    std::vector<std::string_view> all = strings(at::arange(kept));
    all.resize(rows);
    const auto* text = static_cast<const char*>(added.keys.text->const_data_ptr());
    for (int64_t i = 0, start = 0; const int64_t end : span_of(added.keys.items)) {
      all[span_of(added.rows)[i++]] = {text + std::exchange(start, end), text + end};
    }
    keys = Keys(all);
  } else {
    keys = at::empty({rows}, keys.items.options());
    as_bits(keys.items).narrow(0, 0, kept).copy_(as_bits(table_.keys(kept).items));
    write_rows(keys.items, added.rows, added.keys.items);
  }
  return with_capacity(keys, kind_, device_, keys.take(at::arange(0)), spare, max_rows);
}

}  // namespace pinion::embedding
