#include "ops/hash/lookup.h"

#include <ATen/ops/scalar_tensor.h>

#include <array>
#include <cstring>
#include <limits>

#include "backend/torch/compat.h"
#include "ops/aten/rows.h"
#include "ops/hash/launch.h"
#include "ops/hash/texts.h"
#include "ops/memory/huge_pages.h"
#include "ops/memory/packed_copies.h"
#include "ops/memory/recycled.h"

namespace pinion::hash {

Lookup::Lookup(const Query& query, const Table& table)
    : table_(table), query_(table_.checked(query.keys, Table::Use::kRead)) {
  auto [words, exact] = table_.words(query_);
  if (query.valid.defined()) {
    TORCH_CHECK(query.valid.scalar_type() == at::kBool && query.valid.sizes() == words.sizes(),
                "`valid` must be a bool mask in the query's shape");
    exact = both(exact, query.valid.to(words.device()));
  }
  words_ = std::move(words);
  valid_ = exact.defined() ? exact.contiguous() : exact;
  if (query_.text) {
    texts_ = query_;
  }
}

Lookup::Lookup(const Table& table, const Keys& query, const std::optional<at::Tensor>& valid)
    : Lookup({query, valid.value_or(at::Tensor())}, table) {
  const at::Device device = query_.items.is_cpu() ? table_.device() : query_.items.device();
  for (at::Tensor* tensor : {&words_, &valid_}) {
    if (tensor->defined() && tensor->device() != device) {
      *tensor = tensor->to(device);
    }
  }
  if (texts_) {
    texts_ = texts_->to(device);
  }
}

std::vector<at::Tensor> Lookup::find_all(std::span<const Table* const> tables,
                                         std::vector<Query> queries) {
  std::array<std::vector<size_t>, 2> by_place;  // the CPU, and the device
  std::vector<at::Tensor*> moved;
  for (size_t i = 0; i < tables.size(); ++i) {
    auto& [keys, valid] = queries[i];
    by_place.at(tables[i]->device().is_cpu() ? 0 : 1).push_back(i);
    if (tables[i]->device().is_cpu()) {
      moved.insert(moved.end(), {&keys.items, &valid});
      keys.text ? moved.push_back(&*keys.text) : void();
    }
  }
  download_together(moved);
  std::vector<at::Tensor> rows(tables.size());
  for (const std::vector<size_t>& chosen : by_place) {
    if (chosen.empty()) {
      continue;
    }
    const at::Device device = tables[chosen[0]]->device();
    std::vector<Lookup> lookups;
    lookups.reserve(chosen.size());
    moved.clear();
    int64_t count = 0;
    for (const size_t i : chosen) {
      Lookup& lookup = lookups.emplace_back(Lookup(queries[i], *tables[i]));
      moved.insert(moved.end(), {&lookup.words_, &lookup.valid_});
      count += lookup.words_.numel();
    }
    upload_together(moved, device);
    const at::Tensor all = recycled_empty({count}, at::device(device).dtype(at::kLong));
    std::vector<const Table*> own_tables;
    std::vector<PinionHashLookup> requests;
    requests.reserve(chosen.size());
    for (int64_t first = 0; const Lookup& lookup : lookups) {
      const int64_t own = lookup.words_.numel();
      rows[chosen[requests.size()]] = compat::view_of(all, at::kLong, {own}, {1}, first);
      requests.emplace_back(lookup.request()).rows = all.mutable_data_ptr<int64_t>() + first;
      own_tables.push_back(&lookup.table_);
      first += own;
    }
    launch_finds(own_tables, device, requests);
  }
  return rows;
}

PinionHashLookup Lookup::request() const {
  PinionHashLookup request{};
  request.row_count = table_.capacity();
  request.queries = static_cast<const uint64_t*>(words_.const_data_ptr());
  request.count = words_.numel();
  if (valid_.defined()) {
    request.valid = static_cast<const uint8_t*>(valid_.const_data_ptr());
  }
  if (texts_) {
    request.query_text = as_texts(*texts_);
  }
  return request;
}

at::Tensor Lookup::empty_rows() const {
  return empty_on_huge_pages(words_.sizes(), words_.options());
}

at::Tensor Lookup::find() const {
  at::Tensor rows = empty_rows();
  PinionHashLookup lookup = request();
  lookup.rows = rows.mutable_data_ptr<int64_t>();
  launch_lookup(table_, {}, device(), lookup);
  return rows;
}

void Lookup::require_found(const at::Tensor& rows, const std::string& advice) const {
  if (const int64_t position = first_true(rows.lt(0)); position >= 0) {
    // Python's nulls and timestamps reach here as numbers that would only mislead.
    const std::string key = valid_.defined() ? "" : " (" + query_.describe(position) + ")";
    TORCH_CHECK_INDEX(false, "the key at position ", position, " of the query", key,
                      " is missing; ", advice);
  }
}

at::Tensor Lookup::missing_value(at::ScalarType dtype,
                                 const std::optional<at::Scalar>& fill) const {
  if (fill) {
    return at::scalar_tensor(*fill, dtype);
  }
  if (at::isFloatingType(dtype) || at::isComplexType(dtype)) {
    return at::scalar_tensor(std::numeric_limits<double>::quiet_NaN(), dtype);
  }
  if (at::isSignedType(dtype)) {
    return at::scalar_tensor(-1, dtype);
  }
  require_found(find(), c10::str(dtype, " values have no marker for that, so give a default"));
  return at::scalar_tensor(0, dtype);
}

PinionHashLookup Lookup::request_on_cpu() const {
  return with_table(table_, request());
}

void Lookup::gather(const at::Tensor& values, const at::Tensor& fill, const at::Tensor& out,
                    const at::Tensor& rows) const {
  const size_t element = values.itemsize();
  PinionHashLookup lookup = request();
  lookup.row_count = values.size(0);
  lookup.rows = rows.defined() ? rows.mutable_data_ptr<int64_t>() : nullptr;
  lookup.out = out.mutable_data_ptr();
  lookup.row_bytes = row_elements(values) * element;
  lookup.row_stride = values.stride(0) * element;
  for (size_t offset = 0; offset < sizeof(lookup.fill); offset += element) {
    std::memcpy(lookup.fill + offset, fill.const_data_ptr(), element);
  }
  launch_lookup(table_, values, device(), lookup);
}

}  // namespace pinion::hash
