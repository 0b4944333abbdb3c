#include "ops/hash/lookup.h"

#include <cstring>

#include "backend/hash/layout.h"
#include "ops/hash/huge_pages.h"
#include "ops/hash/launch.h"
#include "ops/rows.h"

namespace pinion::hash {

Lookup::Lookup(const at::Tensor& table, const at::Tensor& keys, const at::Tensor& query,
               const std::optional<at::Tensor>& valid)
    : device_(table.device()) {
  TORCH_CHECK(table.scalar_type() == at::kLong && table.dim() == 2 && table.size(0) >= 2 &&
                  table.size(1) * sizeof(int64_t) == kLineBytes && table.is_contiguous() &&
                  keys.dim() == 1,
              "lookup: these tensors are not a Pinion hash table");
  TORCH_CHECK(query.is_cpu() || query.device() == device_, "lookup: the table is on ", device_,
              " and the query on ", query.device(),
              ", but they must be on the same device; move one with .to()");
  queries_ = encode_queries(query.device() == device_ ? query : query.to(device_), valid,
                            keys.scalar_type());
  request_.struct_size = sizeof(request_);
  request_.table = table.const_data_ptr();
  request_.bucket_count = table.size(0) - 1;
  request_.row_count = keys.size(0);
  request_.queries = static_cast<const uint64_t*>(queries_.words.const_data_ptr());
  if (queries_.valid.defined()) {
    request_.valid = static_cast<const uint8_t*>(queries_.valid.const_data_ptr());
  }
  request_.count = query.numel();
}

at::Tensor Lookup::empty_rows() const {
  return empty_on_huge_pages(queries_.words.sizes(), queries_.words.options());
}

at::Tensor Lookup::find() const {
  at::Tensor rows = empty_rows();
  PinionHashLookup request = request_;
  request.rows = rows.mutable_data_ptr<int64_t>();
  launch_lookup(device_, request);
  return rows;
}

void Lookup::gather(const at::Tensor& values, const at::Tensor& fill, const at::Tensor& out,
                    const at::Tensor& rows) const {
  const size_t element = values.itemsize();
  PinionHashLookup request = request_;
  request.rows = rows.defined() ? rows.mutable_data_ptr<int64_t>() : nullptr;
  request.out = out.mutable_data_ptr();
  request.values = values.const_data_ptr();
  request.row_bytes = row_elements(values) * element;
  request.row_stride = values.stride(0) * element;
  for (size_t offset = 0; offset < sizeof(request.fill); offset += element) {
    std::memcpy(request.fill + offset, fill.const_data_ptr(), element);
  }
  launch_lookup(device_, request);
}

}  // namespace pinion::hash
