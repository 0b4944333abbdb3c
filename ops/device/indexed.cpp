#include "ops/device/indexed.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "backend/torch/compat.h"
#include "backend/torch/guard.h"
#include "backend/torch/race_check.h"

namespace pinion {
namespace {

using Indices = std::vector<at::Tensor>;

// Copies the bytes as they lie, since any other copy would count as a staged call.
at::Tensor on_cpu(const at::Tensor& index) {
  if (index.is_cpu() || index.numel() == 0) {
    return index.cpu();
  }
  const races::Region region = race_check::region_of(index);
  const at::Tensor copy = at::empty_strided(index.sizes(), index.strides(), index.scalar_type());
  current_stream(index.device())
      .copy_now(PINION_COPY_TO_HOST, copy.mutable_data_ptr(), index.const_data_ptr(),
                region.end() - region.start());
  return copy;
}

int64_t dimension(const NamedArguments& call, const at::Tensor& tensor) {
  return c10::maybe_wrap_dim(call["dim"].toInt(), tensor.dim());
}

Indices of_subscript(const NamedArguments& call, const at::Tensor& /*tensor*/) {
  Indices indices;
  for (const c10::IValue& element : call["indices"].toListRef()) {
    if (!tensor_in(element).defined()) {
      indices.emplace_back();
    } else if (const at::Tensor index = on_cpu(element.toTensor()); is_mask(index)) {
      std::ranges::copy(index.nonzero().unbind(1), std::back_inserter(indices));
    } else {
      indices.push_back(index);
    }
  }
  return indices;
}

Indices of_slices(const NamedArguments& call, const at::Tensor& tensor) {
  Indices indices(dimension(call, tensor));
  indices.push_back(on_cpu(call.tensor("index")));
  return indices;
}

Indices of_elements(const NamedArguments& call, const at::Tensor& tensor) {
  at::Tensor index = on_cpu(call.tensor("index"));
  const int64_t indexed = dimension(call, tensor);
  Indices indices(std::max(index.dim(), indexed + 1));
  for (int64_t d = 0; d < index.dim(); ++d) {
    if (d != indexed && index.stride(d) == 0 && index.size(d) == tensor.size(d)) {
      index = index.narrow(d, 0, 1);  // it picks whole rows, as a graph's aggregations do
    } else if (d != indexed) {
      at::DimVector shape(index.dim() - d, 1);
      shape[0] = index.size(d);
      indices[d] = at::arange(shape[0]).view(shape);
    }
  }
  indices[indexed] = index;
  return indices;
}

Indices of_positions(const NamedArguments& call, const at::Tensor& tensor) {
  at::Tensor flat = on_cpu(call.tensor("index")).remainder(tensor.numel());
  Indices indices(tensor.dim());
  for (int64_t d = tensor.dim() - 1; d >= 0; --d) {
    indices[d] = flat.remainder(tensor.size(d));
    flat = flat.floor_divide(tensor.size(d));
  }
  return indices;
}

Indices of_embedding(const NamedArguments& call, const at::Tensor& /*tensor*/) {
  return {on_cpu(call.tensor("indices"))};
}

// As when an optimizer adds a sparse gradient.
Indices of_sparse_addend(const NamedArguments& call, const at::Tensor& /*tensor*/) {
  const at::Tensor other = call.tensor("other");
  return other.defined() && other.is_sparse()
             ? on_cpu(compat::indices_and_values(other).first).unbind(0)
             : Indices();
}

// A table's operators start with the same four arguments.
Indices of_keys(const NamedArguments& call, const at::Tensor& /*tensor*/) {
  static const auto kFind = c10::Dispatcher::singleton().findSchemaOrThrow("pinion::hash_find", "");
  torch::jit::Stack stack(call.values.begin(), call.values.begin() + 4);
  stack.emplace_back();
  kFind.callBoxed(stack);
  const at::Tensor rows = on_cpu(stack.at(0).toTensor());
  return {rows.masked_select(rows.ge(0))};
}

Rows rows_at(const at::Tensor& tensor, const Indices& indices) {
  if (indices.empty() || std::ssize(indices) > tensor.dim()) {
    return {};
  }
  at::Tensor offsets;
  at::DimVector sizes(tensor.sizes());
  for (size_t d = 0; d < indices.size(); ++d) {
    if (indices[d].defined()) {
      const at::Tensor part = indices[d].to(at::kLong).remainder(std::exchange(sizes[d], 1));
      part.mul_(tensor.strides()[d] * tensor.itemsize());
      offsets = offsets.defined() ? offsets.add(part) : part;
    }
  }
  if (!offsets.defined() || offsets.numel() == 0) {
    return {.none = offsets.defined()};
  }
  offsets = offsets.contiguous();
  const auto* first = offsets.const_data_ptr<int64_t>();
  const races::Region row(tensor.const_data_ptr(), tensor.itemsize(), sizes,
                          {tensor.strides().data(), tensor.strides().size()});
  return {.footprint = races::Footprint(row, {first, first + offsets.numel()})};
}

}  // namespace

const Indexed* indexed_by(const c10::FunctionSchema& schema) {
  static const auto& kAll = *new std::unordered_map<std::string_view, Indexed>{
      {"aten::index", {"self", of_subscript}},
      {"aten::_index_put_impl_", {"self", of_subscript}},
      {"aten::index_select", {"self", of_slices}},
      {"aten::index_add_", {"self", of_slices}},
      {"aten::index_copy_", {"self", of_slices}},
      {"aten::index_fill_", {"self", of_slices}},
      {"aten::index_reduce_", {"self", of_slices}},
      {"aten::gather", {"self", of_elements}},
      {"aten::scatter_", {"self", of_elements}},
      {"aten::scatter_add_", {"self", of_elements}},
      {"aten::scatter_reduce_", {"self", of_elements}},
      {"aten::take", {"self", of_positions}},
      {"aten::put_", {"self", of_positions}},
      {"aten::embedding", {"weight", of_embedding}},
      {"aten::embedding_renorm_", {"self", of_embedding}},
      {"aten::_embedding_bag", {"weight", of_embedding}},
      {"aten::_embedding_bag_forward_only", {"weight", of_embedding}},
      {"aten::add_", {"self", of_sparse_addend}},
      {"pinion::hash_gather", {"values", of_keys}},
      {"pinion::hash_gather_into", {"values", of_keys}},
      {"pinion::hash_gather_quantized", {"stored", of_keys}},
      {"pinion::hash_gather_quantized_into", {"stored", of_keys}}};
  const auto found = kAll.find(schema.name());
  return found != kAll.end() ? &found->second : nullptr;
}

Rows rows_of(const Indexed& indexed, const NamedArguments& call, const at::Tensor& tensor) {
  if (tensor.is_nested() || tensor.layout() != at::kStrided || tensor.numel() <= 1) {
    return {};
  }
  // No profiler, mode or transform is to see these operators.
  const at::DisableRecordFunctionGuard unobserved;
  const c10::impl::ForceDispatchKeyGuard plain(
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  try {
    return rows_at(tensor, indexed.indices(call, tensor));
  } catch (const c10::Error&) {  // the operator is about to refuse its arguments
    return {.none = true};
  }
}

}  // namespace pinion
