// Kernels of the operators that fetch values by key.
#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/scalar_tensor.h>
#include <torch/library.h>

#include <limits>

#include "backend/torch/compat.h"
#include "ops/aten/rows.h"
#include "ops/hash/lookup.h"
#include "ops/hash/ops.h"
#include "ops/memory/huge_pages.h"

namespace pinion::hash {
namespace {

void check_values(const Table& table, const at::Tensor& values) {
  TORCH_CHECK(values.device() == table.device(), "gather: the table is on ", table.device(),
              " and the values on ", values.device(), ", but they must be on the same device");
  TORCH_CHECK_VALUE(values.dim() >= 1 && values.size(0) <= table.capacity(),
                    "gather: the values need a row for each key, not the shape ", values.sizes());
  check_storage(values, "the values");
}

// The value of a missing element. If the dtype has none, this checks that no key is missing.
at::Tensor missing_value(const Lookup& lookup, const at::Tensor& values,
                         const std::optional<at::Scalar>& fill) {
  const at::ScalarType dtype = values.scalar_type();
  if (fill) {
    return at::scalar_tensor(*fill, dtype);
  }
  if (values.is_floating_point() || values.is_complex()) {
    return at::scalar_tensor(std::numeric_limits<double>::quiet_NaN(), dtype);
  }
  if (values.is_signed()) {
    return at::scalar_tensor(-1, dtype);
  }
  lookup.require_found(lookup.find(),
                       c10::str(dtype, " values have no marker for that, so give a default"));
  return at::scalar_tensor(0, dtype);
}

// `out` is contiguous. `rows` may be undefined.
void gather_rows(const Lookup& lookup, const at::Tensor& values, const at::Tensor& fill,
                 const at::Tensor& out, const at::Tensor& rows) {
  if (has_contiguous_rows(values)) {
    lookup.gather(values, fill, out, rows);
    return;
  }
  TORCH_CHECK_VALUE(lookup.device() == values.device(),
                    "gather: a GPU can read pinned values only if each row is contiguous");
  // Two passes, rather than a copy of all the values to read a few.
  const at::Tensor found = lookup.find();
  const at::Tensor flat = found.view(-1);
  at::DimVector mask_shape(values.dim(), 1);
  mask_shape[0] = flat.numel();
  const at::Tensor picked = as_bits(values).index({flat.clamp_min(0)});
  as_bits(out).copy_(picked.where(flat.ge(0).view(mask_shape), as_bits(fill)).reshape(out.sizes()));
  if (rows.defined()) {
    rows.copy_(found);
  }
}

std::tuple<at::Tensor, at::Tensor> gather(at::TensorList parts, const at::Tensor& query,
                                          const ops::Optional& text, const ops::Optional& valid,
                                          const at::Tensor& values,
                                          const std::optional<at::Scalar>& fill,
                                          bool /*sparse_grad*/) {
  const Table table = ops::table_for(parts);
  check_values(table, values);
  const Lookup lookup(table, {query, text}, valid);
  const at::Tensor marker = missing_value(lookup, values, fill);
  const at::Tensor out =
      empty_on_huge_pages(gathered_shape(values, query), values.options().device(lookup.device()));
  const at::Tensor rows = lookup.empty_rows();
  gather_rows(lookup, values, marker, out, rows);
  return {out, rows};
}

void gather_into(at::TensorList parts, const at::Tensor& query, const ops::Optional& text,
                 const ops::Optional& valid, const at::Tensor& values,
                 const std::optional<at::Scalar>& fill, const at::Tensor& out) {
  const Table table = ops::table_for(parts);
  check_values(table, values);
  const at::DimVector shape = gathered_shape(values, query);
  const Lookup lookup(table, {query, text}, valid);
  TORCH_CHECK(out.device() == lookup.device(), "gather: the result is on ", lookup.device(),
              " and `out` on ", out.device(), ", but they must be on the same device");
  TORCH_CHECK_TYPE(out.dtype() == values.dtype(), "gather: `out` must have the values' dtype ",
                   values.dtype(), ", not ", out.dtype());
  TORCH_CHECK_VALUE(out.sizes() == at::IntArrayRef(shape) || out.numel() == 0,
                    "gather: `out` must be empty or have the shape ", at::IntArrayRef(shape),
                    ", not ", out.sizes());
  at::assert_no_internal_overlap(out);
  check_storage(out, "`out`");
  const at::Tensor marker = missing_value(lookup, values, fill);

  // Writing straight into memory that is still being read would give wrong rows.
  const bool shares_memory = out.is_alias_of(values) || out.is_alias_of(query) ||
                             out.is_alias_of(table.lines()) || (valid && out.is_alias_of(*valid));
  const bool direct = !shares_memory && out.is_contiguous();
  const at::AutoDispatchBelowADInplaceOrView one_version_step;
  if (direct) {
    gather_rows(lookup, values, marker, out.resize_(shape), {});
  } else {
    const at::Tensor result = empty_on_huge_pages(shape, out.options());
    gather_rows(lookup, values, marker, result, {});
    out.resize_(shape).copy_(result);
  }
  compat::mark_written(out);
}

TORCH_LIBRARY_IMPL(pinion, CompositeExplicitAutograd, library) {
  library.impl("hash_gather", TORCH_FN(gather));
  library.impl("hash_gather_into", TORCH_FN(gather_into));
}

}  // namespace
}  // namespace pinion::hash
