#include "ops/aten/strided_copy.h"

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>

#include <algorithm>
#include <optional>

#include "backend/runtime/transfers.h"
#include "backend/torch/guard.h"
#include "ops/aten/driver_type.h"

namespace pinion {
namespace {

PinionView view_of(const at::Tensor& tensor, void* address, PinionType type) {
  PinionView view{.address = address,
                  .type = type,
                  .element_bytes = static_cast<uint32_t>(tensor.itemsize()),
                  .strides = {}};
  std::ranges::transform(tensor.strides(), view.strides,
                         [&](int64_t stride) { return stride * tensor.itemsize(); });
  return view;
}

}  // namespace

bool try_driver_copy(const at::Tensor& from, const at::Tensor& to) {
  const bool converts = from.dtype() != to.dtype();
  const auto type_of = [&](const at::Tensor& tensor) {
    return converts ? driver_type(tensor.scalar_type()) : PINION_TYPE_BYTES;
  };
  const std::optional<PinionType> from_type = type_of(from);
  const std::optional<PinionType> to_type = type_of(to);
  if (!from_type || !to_type || to.numel() == 0 || to.dim() > PINION_MAX_RANK ||
      from.is_conj() != to.is_conj() || from.is_neg() != to.is_neg() || from.is_alias_of(to) ||
      !at::is_expandable_to(from.sizes(), to.sizes()) ||
      at::has_internal_overlap(to) == at::MemOverlap::Yes) {
    return false;
  }
  PinionStridedCopy copy{.struct_size = sizeof(PinionStridedCopy),
                         .rank = static_cast<uint32_t>(to.dim()),
                         .sizes = {},
                         .to = view_of(to, to.mutable_data_ptr(), *to_type),
                         .from = view_of(from.expand(to.sizes()),
                                         const_cast<void*>(from.const_data_ptr()), *from_type)};
  std::ranges::copy(to.sizes(), copy.sizes);
  return try_copy_strided(current_stream(to.device()), copy);
}

}  // namespace pinion
