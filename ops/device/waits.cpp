// Read from PyTorch's CUDA kernels. A composite operator needs no rule, as its parts are observed.
#include "ops/device/waits.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "backend/torch/compat.h"
#include "backend/torch/compat_autograd.h"
#include "backend/torch/pinned_allocator.h"
#include "ops/aten/schemas.h"

namespace pinion {
namespace {

using When = Wait::When;

bool on_device(const at::Tensor& tensor) {
  return tensor.defined() && is_pinion(tensor);
}

Wait first_if(bool waits) {
  return {.when = waits ? When::kFirst : When::kNever};
}

Wait last_if(bool waits) {
  return {.when = waits ? When::kLast : When::kNever};
}

Wait always_first(const NamedArguments& /*call*/) {
  return first_if(true);
}

Wait always_last(const NamedArguments& /*call*/) {
  return last_if(true);
}

// PyTorch makes `x[mask] = number` a masked_fill_ on CUDA. For other devices, older versions put
// the number in a tensor there first.
bool fills_by_mask(const NamedArguments& call, size_t indices) {
  const at::Tensor value = call.tensor("values");
  return indices == 1 && value.defined() && value.numel() == 1 && !call.is_true("accumulate") &&
         (value.is_cpu() || value.storage().unsafeGetStorageImpl() == just_filled);
}

Wait of_indexing(const NamedArguments& call) {
  size_t count = 0;
  bool has_mask = false;
  for (const c10::IValue& element : call["indices"].toListRef()) {
    const at::Tensor index = tensor_in(element);
    if (!index.defined()) {
      continue;
    }
    if (index.is_cpu() && !is_mask(index) && index.numel() > 0) {
      return {When::kFirst, "an index that is on the CPU"};
    }
    has_mask |= is_mask(index) && on_device(index);
    ++count;
  }
  if (has_mask) {
    return fills_by_mask(call, count) ? Wait() : Wait{When::kFirst, "indexing by a mask"};
  }
  const at::Tensor value = call.tensor("values");
  return value.defined() && value.is_cpu() ? Wait{When::kFirst, "a value that is on the CPU"}
                                           : Wait();
}

Wait of_isin(const NamedArguments& call) {
  const at::Tensor elements = call.tensor("elements");
  const at::Tensor tests = call.tensor("test_elements");
  return first_if(elements.defined() && tests.defined() && !call.is_true("assume_unique") &&
                  tests.numel() >= static_cast<int64_t>(10 * std::pow(elements.numel(), 0.145)));
}

// A missing key is an error unless the result has a value for it.
Wait of_lookup(const NamedArguments& call) {
  const at::Tensor values = call.tensor("values");
  const bool needs_default = values.defined() && call["fill"].isNone() &&
                             at::isIntegralType(values.scalar_type(), /*includeBool=*/true) &&
                             !at::isSignedType(values.scalar_type());
  if (needs_default || !call["if_missing"].isNone()) {
    return {When::kMaybe, "a table's check for missing keys"};
  }
  return call.tensor("query").is_cpu() ? Wait{When::kMaybe, "a table's query that is on the CPU"}
                                       : Wait();
}

const std::unordered_map<std::string_view, WaitRule>& wait_rules() {
  static const auto* const kRules = [] {
    auto* all = new std::unordered_map<std::string_view, WaitRule>;
    const auto add = [&](std::initializer_list<std::string_view> names, WaitRule rule) {
      for (const std::string_view name : names) {
        all->emplace(name, rule);
      }
    };
    add({"aten::_local_scalar_dense", "aten::equal", "aten::_linalg_svd", "aten::_linalg_eigh",
         "aten::linalg_eig", "aten::_linalg_eigvals", "aten::linalg_eigvals", "aten::linalg_lstsq",
         "aten::cholesky", "aten::cholesky_inverse", "aten::_nested_tensor_from_mask_left_aligned",
         "aten::_linalg_check_errors", "pinion::hash_build"},
        always_last);
    add({"aten::nonzero", "aten::masked_select", "aten::_unique", "aten::_unique2",
         "aten::unique_consecutive", "aten::unique_dim", "aten::unique_dim_consecutive",
         "aten::bincount", "aten::_ctc_loss", "aten::_ctc_loss_backward", "aten::linalg_matrix_exp",
         "aten::_to_sparse", "aten::_to_sparse_csr", "aten::_to_sparse_csc", "aten::_coalesce",
         "aten::_nested_tensor_from_mask", "aten::_fake_quantize_learnable_per_tensor_affine",
         "aten::fake_quantize_per_channel_affine_cachemask", "pinion::hash_insert"},
        always_first);
    add({"aten::index", "aten::_index_put_impl"}, of_indexing);
    add({"aten::masked_fill", "aten::index_fill"},
        [](const NamedArguments& call) { return first_if(on_device(call.tensor("value"))); });
    add({"aten::repeat_interleave"},
        [](const NamedArguments& call) { return first_if(call["output_size"].isNone()); });
    add({"aten::histc"}, [](const NamedArguments& call) {
      return first_if(call["min"].toScalar().toDouble() == call["max"].toScalar().toDouble());
    });
    add({"aten::mode"}, [](const NamedArguments& call) {
      const at::Tensor self = call.tensor("self");
      return first_if(self.dim() > 0 && self.size(call["dim"].toInt()) > 2048);
    });
    add({"aten::isin"}, of_isin);
    add({"aten::searchsorted"},
        [](const NamedArguments& call) { return first_if(on_device(call.tensor("sorter"))); });
    add({"aten::segment_reduce"}, [](const NamedArguments& call) {
      return first_if(on_device(call.tensor("lengths")) && !call.is_true("unsafe"));
    });
    add({"aten::linalg_cholesky_ex", "aten::linalg_inv_ex", "aten::linalg_lu_factor_ex",
         "aten::linalg_ldl_factor_ex", "aten::_linalg_solve_ex"},
        [](const NamedArguments& call) { return last_if(call.is_true("check_errors")); });
    add({"pinion::hash_find", "pinion::hash_gather", "pinion::hash_gather_into",
         "pinion::hash_gather_quantized", "pinion::hash_gather_quantized_into",
         "pinion::hash_erase"},
        of_lookup);
    return all;
  }();
  return *kRules;
}

// CUDA moves such memory as it is. It first rearranges any other in a buffer that is not pinned.
bool needs_no_buffer(const at::Tensor& on_host, const at::Tensor& other) {
  return on_host.sizes() == other.sizes() &&
         (on_host.is_contiguous() ||
          (on_host.is_non_overlapping_and_dense() && on_host.strides() == other.strides()));
}

}  // namespace

WaitRule wait_rule(const c10::OperatorHandle& op) {
  if (const auto found = wait_rules().find(base_name(op.schema())); found != wait_rules().end()) {
    return found->second;
  }
  if (op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape)) {
    return always_last;
  }
  return nullptr;
}

bool always_waits(std::string_view name) {
  const auto found = wait_rules().find(name);
  return found != wait_rules().end() &&
         (found->second == always_first || found->second == always_last);
}

bool cuda_takes_another_path() {
  const std::string node = compat::backward_node();
  return node == "MaxBackward1" || node == "MinBackward1" || node == "MedianBackward0" ||
         node == "NanmedianBackward0";
}

Wait wait_of_copy(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const bool downloads = to.is_cpu();
  const at::Tensor& on_host = downloads ? to : from;
  if (to.numel() == 0) {
    return {};
  }
  if (!non_blocking) {
    return {When::kLast,
            downloads ? "a blocking copy to the host" : "a blocking copy from the host"};
  }
  if (!is_pinned_address(on_host.storage().data())) {
    return downloads ? Wait{When::kLast, "a non_blocking copy to memory that is not pinned"}
                     : Wait{When::kMaybe, "a non_blocking copy from memory that is not pinned"};
  }
  return needs_no_buffer(on_host, downloads ? from : to)
             ? Wait()
             : Wait{When::kMaybe, "a non_blocking copy of pinned memory that is not contiguous"};
}

}  // namespace pinion
