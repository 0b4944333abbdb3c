// Kernels of the operators that fetch values by key.
#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include "backend/torch/compat.h"
#include "ops/aten/rows.h"
#include "ops/hash/lookup.h"
#include "ops/hash/ops.h"
#include "ops/hash/quantized.h"
#include "ops/memory/file_mapping.h"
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
  check_mapped(values);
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
  const at::Tensor marker = lookup.missing_value(values.scalar_type(), fill);
  const at::Tensor out =
      empty_on_huge_pages(gathered_shape(values, query), values.options().device(lookup.device()));
  const at::Tensor rows = lookup.empty_rows();
  gather_rows(lookup, values, marker, out, rows);
  return {out, rows};
}

// Writes all of a contiguous `out`.
void write_result(const Lookup& lookup, const Values& values, const at::Tensor& marker,
                  const at::Tensor& out) {
  if (values.bits != 0) {
    expand(values, lookup, marker.item<float>(), out);
  } else {
    gather_rows(lookup, values.stored, marker, out, {});
  }
}

void gather_values_into(const Table& table, const Keys& query, const ops::Optional& valid,
                        const Values& values, const std::optional<at::Scalar>& fill,
                        const at::Tensor& out) {
  const at::DimVector shape = values.shape_for(query.items.sizes());
  const Lookup lookup(table, query, valid);
  TORCH_CHECK(out.device() == lookup.device(), "gather: the result is on ", lookup.device(),
              " and `out` on ", out.device(), ", but they must be on the same device");
  TORCH_CHECK_TYPE(out.dtype() == values.dtype, "gather: `out` must have the values' dtype ",
                   c10::scalarTypeToTypeMeta(values.dtype), ", not ", out.dtype());
  TORCH_CHECK_VALUE(out.sizes() == at::IntArrayRef(shape) || out.numel() == 0,
                    "gather: `out` must be empty or have the shape ", at::IntArrayRef(shape),
                    ", not ", out.sizes());
  at::assert_no_internal_overlap(out);
  check_storage(out, "`out`");
  const at::Tensor marker = lookup.missing_value(values.dtype, fill);

  // Writing straight into memory that is still being read would give wrong rows.
  const bool shares_memory = out.is_alias_of(values.stored) || out.is_alias_of(query.items) ||
                             out.is_alias_of(table.lines()) || (valid && out.is_alias_of(*valid));
  const bool direct = !shares_memory && out.is_contiguous();
  const at::AutoDispatchBelowADInplaceOrView one_version_step;
  if (direct) {
    write_result(lookup, values, marker, out.resize_(shape));
  } else {
    const at::Tensor result = empty_on_huge_pages(shape, out.options());
    write_result(lookup, values, marker, result);
    out.resize_(shape).copy_(result);
  }
  compat::mark_written(out);
}

void gather_into(at::TensorList parts, const at::Tensor& query, const ops::Optional& text,
                 const ops::Optional& valid, const at::Tensor& values,
                 const std::optional<at::Scalar>& fill, const at::Tensor& out) {
  const Table table = ops::table_for(parts);
  check_values(table, values);
  gather_values_into(table, {query, text}, valid, Values::plain(values), fill, out);
}

Values quantized_values(const at::Tensor& stored, at::ScalarType dtype, int64_t bits,
                        at::IntArrayRef row_shape) {
  Values values{stored, dtype, bits, row_shape.vec()};
  check_quantized(values);
  return values;
}

at::Tensor gather_quantized(at::TensorList parts, const at::Tensor& query,
                            const ops::Optional& text, const ops::Optional& valid,
                            const at::Tensor& stored, at::ScalarType dtype, int64_t bits,
                            at::IntArrayRef row_shape, const std::optional<at::Scalar>& fill) {
  const Table table = ops::table_for(parts);
  check_values(table, stored);
  const Values values = quantized_values(stored, dtype, bits, row_shape);
  const Lookup lookup(table, {query, text}, valid);
  const at::Tensor marker = lookup.missing_value(dtype, fill);
  at::Tensor out = empty_on_huge_pages(values.shape_for(query.sizes()),
                                       at::dtype(dtype).device(lookup.device()));
  write_result(lookup, values, marker, out);
  return out;
}

void gather_quantized_into(at::TensorList parts, const at::Tensor& query, const ops::Optional& text,
                           const ops::Optional& valid, const at::Tensor& stored,
                           at::ScalarType dtype, int64_t bits, at::IntArrayRef row_shape,
                           const std::optional<at::Scalar>& fill, const at::Tensor& out) {
  const Table table = ops::table_for(parts);
  check_values(table, stored);
  gather_values_into(table, {query, text}, valid, quantized_values(stored, dtype, bits, row_shape),
                     fill, out);
}

at::Tensor expand_all(const at::Tensor& stored, at::ScalarType dtype, int64_t bits,
                      at::IntArrayRef row_shape) {
  const Values values = quantized_values(stored, dtype, bits, row_shape);
  at::Tensor out =
      empty_on_huge_pages(values.shape_for(stored.size(0)), stored.options().dtype(dtype));
  const std::shared_lock reading(memory_gate());
  expand(values, out);
  return out;
}

TORCH_LIBRARY_IMPL(pinion, CompositeExplicitAutograd, library) {
  library.impl("hash_gather", TORCH_FN(gather));
  library.impl("hash_gather_into", TORCH_FN(gather_into));
  library.impl("hash_gather_quantized", TORCH_FN(gather_quantized));
  library.impl("hash_gather_quantized_into", TORCH_FN(gather_quantized_into));
  library.impl("hash_expand", TORCH_FN(expand_all));
}

}  // namespace
}  // namespace pinion::hash
