// Reads and writes rows by position on opaque devices, where the fallback would stage the whole
// table. Anything unusual, wrong arguments included, is left to the fallback.
#include <ATen/ExpandUtils.h>
#include <ATen/core/ivalue.h>
#include <ATen/native/Resize.h>

#include "backend/runtime/transfers.h"
#include "backend/torch/compat.h"
#include "backend/torch/guard.h"
#include "backend/torch/process_state.h"
#include "ops/aten/routing.h"
#include "ops/aten/rows.h"

namespace pinion {
namespace {

using Arguments = std::span<const c10::IValue>;

// `x[i]` accepts negative indices and CPU index tensors. index_select() and index_copy_() do not.
enum class Style : uint8_t { kSubscript, kVector };

bool can_move_rows(const at::Tensor& table, const at::Tensor& index, Style style) {
  return is_pinion(table) && table.dim() > 0 && table.numel() > 0 && !table.is_conj() &&
         !table.is_neg() && has_contiguous_rows(table) && table.stride(0) >= row_elements(table) &&
         index.defined() && (index.scalar_type() == at::kLong || index.scalar_type() == at::kInt) &&
         (index.device() == table.device() || (style == Style::kSubscript && index.is_cpu())) &&
         (style == Style::kSubscript || index.dim() == 1);
}

bool is_first_dim(const at::Tensor& table, const c10::IValue& dim) {
  return dim.toInt() == 0 || dim.toInt() == -table.dim();
}

// The one index of `x[i]`; undefined if there are more.
at::Tensor only_index(const c10::IValue& indices) {
  const auto list = indices.toListRef();
  return list.size() == 1 && list[0].isTensor() ? list[0].toTensor() : at::Tensor();
}

void move(RowMove direction, const at::Tensor& table, const at::Tensor& index, Style style,
          const at::Tensor& packed) {
  const int64_t count = table.size(0);
  const at::Tensor host = index.to(at::kCPU, at::kLong, false, true, at::MemoryFormat::Contiguous);
  const std::span rows(host.mutable_data_ptr<int64_t>(), host.numel());
  for (int64_t& row : rows) {
    TORCH_CHECK_INDEX(row < count && row >= (style == Style::kSubscript ? -count : 0), "index ",
                      row, " is out of bounds for dimension 0 with size ", count);
    row += row < 0 ? count : 0;
  }
  const bool gather = direction == RowMove::kGather;
  const auto address = [](const at::Tensor& tensor, bool written) {
    return written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  };
  move_rows(runtime().device(table.device().index()), current_stream(table.device()), direction,
            {.struct_size = sizeof(PinionRows),
             .table = address(table, !gather),
             .row_count = static_cast<uint64_t>(count),
             .row_bytes = row_elements(table) * table.itemsize(),
             .row_stride = table.stride(0) * table.itemsize(),
             .indices = rows.data(),
             .count = rows.size(),
             .packed = address(packed, gather)});
}

at::Tensor gather(const at::Tensor& table, const at::Tensor& index, Style style) {
  if (!can_move_rows(table, index, style)) {
    return {};
  }
  at::Tensor packed = table.new_empty(gathered_shape(table, index));
  move(RowMove::kGather, table, index, style, packed);
  return packed;
}

at::Tensor scatter(const at::Tensor& table, const at::Tensor& index, Style style,
                   const at::Tensor& values) {
  if (!can_move_rows(table, index, style) || values.dtype() != table.dtype() ||
      values.is_alias_of(table) || index.is_alias_of(table)) {
    return {};
  }
  const at::DimVector shape = gathered_shape(table, index);
  const bool on_device = values.device() == table.device();
  const bool fits = style == Style::kSubscript
                        ? (on_device || (values.is_cpu() && values.dim() == 0)) &&
                              at::is_expandable_to(values.sizes(), shape)
                        : on_device && values.sizes() == at::IntArrayRef(shape);
  if (!fits) {
    return {};
  }
  move(RowMove::kScatter, table, index, style,
       values.to(table.device()).expand(shape).contiguous());
  return table;
}

at::Tensor index_select(Arguments arguments) {
  const at::Tensor& table = arguments[0].toTensor();
  return is_first_dim(table, arguments[1]) ? gather(table, arguments[2].toTensor(), Style::kVector)
                                           : at::Tensor();
}

at::Tensor index_select_out(Arguments arguments) {
  const at::Tensor& table = arguments[0].toTensor();
  const at::Tensor& out = arguments[3].toTensor();
  if (out.device() != table.device() || out.dtype() != table.dtype() || out.is_alias_of(table)) {
    return {};
  }
  const at::Tensor rows = index_select(arguments);
  if (!rows.defined()) {
    return {};
  }
  at::native::resize_output(out, rows.sizes());
  return out.copy_(rows);
}

at::Tensor subscript(Arguments arguments) {
  return gather(arguments[0].toTensor(), only_index(arguments[1]), Style::kSubscript);
}

at::Tensor index_copy(Arguments arguments) {
  const at::Tensor& table = arguments[0].toTensor();
  const at::Tensor& index = arguments[2].toTensor();
  return is_first_dim(table, arguments[1]) && index.scalar_type() == at::kLong
             ? scatter(table, index, Style::kVector, arguments[3].toTensor())
             : at::Tensor();
}

// For `x[i, j]` with an index for each dimension, the elements' positions in x.view(-1), on the
// CPU.
at::Tensor flat_index(const at::Tensor& table, c10::ArrayRef<c10::IValue> indices) {
  if (std::ssize(indices) != table.dim() || !table.is_contiguous()) {
    return {};
  }
  at::Tensor flat;
  for (int64_t dim = 0; dim < table.dim(); ++dim) {
    if (!indices[dim].isTensor() ||
        !can_move_rows(table, indices[dim].toTensor(), Style::kSubscript)) {
      return {};
    }
    const int64_t size = table.size(dim);
    const at::Tensor index = indices[dim].toTensor().to(at::kCPU, at::kLong);
    if ((dim > 0 && index.sizes() != flat.sizes()) ||
        index.lt(-size).logical_or(index.ge(size)).any().item<bool>()) {
      return {};
    }
    flat = dim > 0 ? index.remainder(size).add(flat, size) : index.remainder(size);
  }
  return flat;
}

at::Tensor index_put(Arguments arguments) {
  const at::Tensor& table = arguments[0].toTensor();
  const at::Tensor& values = arguments[2].toTensor();
  if (const bool accumulate = arguments[3].toBool(); accumulate) {
    return {};
  }
  if (const at::Tensor index = only_index(arguments[1]); index.defined()) {
    return scatter(table, index, Style::kSubscript, values);
  }
  const at::Tensor flat = flat_index(table, arguments[1].toListRef());
  return flat.defined() && scatter(table.view(-1), flat, Style::kSubscript, values).defined()
             ? table
             : at::Tensor();
}

}  // namespace

void add_row_ops(Shortcuts& shortcuts) {
  shortcuts["aten::index_select"] = index_select;
  shortcuts["aten::index_select.out"] = index_select_out;
  shortcuts["aten::index.Tensor"] = subscript;
  shortcuts["aten::index_copy_"] = index_copy;
  shortcuts["aten::_index_put_impl_"] = index_put;
}

}  // namespace pinion
