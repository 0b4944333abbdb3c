// Autocast on the device, with the lists of operators that PyTorch keeps for accelerators.
#include <ATen/autocast_mode.h>

#include "backend/torch/compat.h"
#include "backend/torch/stand_in.h"
#include "ops/aten/kernels.h"

namespace at::autocast {  // PyTorch's macros name things in here without a qualifier
namespace {

// CUDA's autocast refuses it, and the CPU's computes it in float32.
Tensor cast_binary_cross_entropy(const Tensor& self, const Tensor& target,
                                 const std::optional<Tensor>& weight, int64_t reduction) {
  TORCH_CHECK(
      !pinion::stand_in::active(),
      "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to "
      "autocast.\nGive the logits to binary_cross_entropy_with_logits or BCEWithLogitsLoss, "
      "which are safe to autocast.");
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(DispatchKey::AutocastPrivateUse1);
  const auto widen = [](const auto& value) {
    return cached_cast(kFloat, value, pinion::kDeviceType);
  };
  return at::binary_cross_entropy(widen(self), widen(target), widen(weight), reduction);
}

// NOLINTNEXTLINE(misc-unused-parameters): the macros use `m`.
void register_policies(torch::Library& m) {
#define PINION_LOWER(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define PINION_FP32(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define PINION_FP32_RESULT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define PINION_WIDEST(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
  AT_FORALL_LOWER_PRECISION_FP(PINION_LOWER)
  AT_FORALL_FP32(PINION_FP32)
  AT_FORALL_FP32_SET_OPT_DTYPE(PINION_FP32_RESULT)
  AT_FORALL_PROMOTE(PINION_WIDEST)
  AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(KERNEL_DIFFERENT_REDISPATCH_SIGNATURE_PRIVATEUSEONE)
  m.impl("binary_cross_entropy", TORCH_FN(cast_binary_cross_entropy));
}

}  // namespace
}  // namespace at::autocast

namespace pinion {

void register_autocast(torch::Library& aten, torch::Library& all) {
  all.fallback(torch::CppFunction::makeFallthrough());
  at::autocast::register_policies(aten);
}

}  // namespace pinion
