// Copies to, from and between devices.
#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <ATen/record_function.h>

#include "backend/torch/compat.h"
#include "backend/torch/cuda_bridge.h"
#include "backend/torch/device_allocator.h"
#include "backend/torch/guard.h"
#include "backend/torch/pinned_allocator.h"
#include "backend/torch/process_state.h"
#include "backend/torch/race_check.h"
#include "ops/aten/aliases.h"
#include "ops/aten/fallback_counts.h"
#include "ops/aten/kernels.h"
#include "ops/aten/strided_copy.h"

namespace pinion {
namespace {

// Whether memcpy can do the copy: both tensors are dense, with the same dtype and layout.
bool is_byte_copy(const at::Tensor& from, const at::Tensor& to) {
  return from.dtype() == to.dtype() && from.is_conj() == to.is_conj() &&
         from.is_neg() == to.is_neg() && from.sizes() == to.sizes() && to.numel() > 0 &&
         ((from.is_contiguous() && to.is_contiguous()) ||
          (from.strides() == to.strides() && to.is_non_overlapping_and_dense()));
}

bool record_use(const at::Tensor& on_device, const Stream& stream) {
  return pinion::record_use(on_device.storage().data_ptr(), stream);
}

void copy_bytes_on_device(const at::Tensor& from, const at::Tensor& to) {
  at::assert_no_partial_overlap(to, from);
  void* target = to.mutable_data_ptr();
  if (target == from.const_data_ptr()) {
    return;
  }
  const Stream& stream = current_stream(to.device());
  // Queuing gains nothing on CPU-addressable memory, as the next operator would wait for the copy.
  if (is_opaque(to.device()) && record_use(from, stream) && record_use(to, stream)) {
    stream.copy(PINION_COPY_ON_DEVICE, target, from.const_data_ptr(), to.nbytes());
  } else {
    stream.copy_now(PINION_COPY_ON_DEVICE, target, from.const_data_ptr(), to.nbytes());
  }
}

void copy_bytes_with_host(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const bool upload = from.is_cpu();
  const PinionCopyKind kind = upload ? PINION_COPY_TO_DEVICE : PINION_COPY_TO_HOST;
  const at::Tensor& on_host = upload ? from : to;
  const at::Tensor& on_device = upload ? to : from;
  const Stream& stream = current_stream(on_device.device());
  void* target = to.mutable_data_ptr();
  // A race check watches the pages of pinned memory, so no copy may run on after this call.
  const bool is_checked = race_check::active();
  races::page_watch::Hold loan;
  if (is_checked) {
    const races::Region bytes = race_check::region_of(on_host);
    loan = {races::page_watch::Hold::Kind::kLoan, bytes.start(), bytes.end()};
  }
  if (non_blocking && pinned_space().record_use(on_host.const_data_ptr(), to.nbytes(), stream) &&
      record_use(on_device, stream)) {
    stream.copy(kind, target, from.const_data_ptr(), to.nbytes());
    if (is_checked) {
      stream.synchronize();
    }
  } else {
    stream.copy_now(kind, target, from.const_data_ptr(), to.nbytes());
  }
}

// PyTorch's kernel broadcasts, converts, follows strides and refuses overlap, all in one pass.
void copy_as(c10::DeviceType kind, const at::Tensor& from, const at::Tensor& to) {
  Aliases aliases(kind, /*keeps_cuda_stream=*/from.is_cuda() || to.is_cuda());
  std::optional<StagedCall> counted;
  if (from.device() == to.device() && is_opaque(to.device()) && !runs_on_cuda() && to.numel() > 0) {
    counted.emplace("aten::copy_", aliases);
  }
  const at::Tensor source = is_pinion(from) ? aliases.alias(from, Access::kRead) : from;
  const at::Tensor target = is_pinion(to) ? aliases.alias(to, Access::kOverwrite) : to;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  target.copy_(source);
  aliases.write_back();
}

// The name that PyTorch's profiler gives to the same copy on CUDA.
const char* copy_name(const at::Tensor& from, const at::Tensor& to) {
  if (is_pinion(from) && is_pinion(to)) {
    return "Memcpy DtoD (Device -> Device)";
  }
  const bool pinned = is_pinned_address((is_pinion(to) ? from : to).storage().data());
  if (is_pinion(to)) {
    return pinned ? "Memcpy HtoD (Pinned -> Device)" : "Memcpy HtoD (Pageable -> Device)";
  }
  return pinned ? "Memcpy DtoH (Device -> Pinned)" : "Memcpy DtoH (Device -> Pageable)";
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  RECORD_FUNCTION(copy_name(from, to), std::vector<c10::IValue>({from, to}));
  const auto is_foreign = [](const at::Tensor& tensor) {
    return !tensor.is_cpu() && !is_pinion(tensor) && !(tensor.is_cuda() && runs_on_cuda());
  };
  const bool one_device = from.device() == to.device();
  if (is_foreign(from) || is_foreign(to)) {
    to.copy_(from.cpu());
  } else if (is_byte_copy(from, to) && one_device) {
    copy_bytes_on_device(from, to);
  } else if (is_byte_copy(from, to) && (from.is_cpu() || to.is_cpu())) {
    copy_bytes_with_host(from, to, non_blocking);
  } else if (!(one_device && is_opaque(to.device()) && try_driver_copy(from, to))) {
    copy_as(runs_on_cuda() ? c10::kCUDA : c10::kCPU, from, to);
  }
  if (!non_blocking && (from.is_cpu() || to.is_cpu())) {
    current_stream(from.is_cpu() ? to.device() : from.device()).wake();
  }
  return to;
}

at::Scalar item(const at::Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "item: the tensor is empty");
  const at::Tensor host = at::detail::empty_cpu({}, self.scalar_type());
  const Stream& stream = current_stream(self.device());
  stream.copy_now(PINION_COPY_TO_HOST, host.mutable_data_ptr(), self.const_data_ptr(),
                  host.nbytes());
  stream.wake();
  return at::native::_local_scalar_dense_cpu(host);
}

}  // namespace

void register_item(torch::Library& aten) {
  const char* name = "aten::_local_scalar_dense";
  if (!has_device_kernel(c10::Dispatcher::singleton().findSchemaOrThrow(name, ""))) {
    aten.impl(name, TORCH_FN(item));
  }
}

void register_copy(torch::Library& aten) {
  aten.impl("_copy_from", TORCH_FN(copy_from));
}

}  // namespace pinion
