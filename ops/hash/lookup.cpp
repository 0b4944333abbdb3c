#include "ops/hash/lookup.h"

#include <ATen/ops/scalar_tensor.h>

#include <cstring>
#include <limits>

#include "ops/aten/rows.h"
#include "ops/hash/launch.h"
#include "ops/hash/texts.h"
#include "ops/memory/huge_pages.h"

namespace pinion::hash {

Lookup::Lookup(Table table, const Keys& query, const std::optional<at::Tensor>& valid)
    : table_(std::move(table)), query_(table_.checked(query, Table::Use::kRead)) {
  const at::Device device = query_.items.is_cpu() ? table_.device() : query_.items.device();
  auto [words, exact] = table_.words(query_);
  if (valid) {
    TORCH_CHECK(valid->scalar_type() == at::kBool && valid->sizes() == words.sizes(),
                "`valid` must be a bool mask in the query's shape");
    exact = both(exact, valid->to(words.device()));
  }
  words_ = words.device() == device ? words : words.to(device);
  if (exact.defined()) {
    valid_ = exact.to(device).contiguous();
  }
  if (query_.text) {
    texts_ = query_.to(device);
  }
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
