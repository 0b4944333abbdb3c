// Autocast on the device, with the lists of operators that PyTorch keeps for accelerators.
#include <ATen/autocast_mode.h>

#include "ops/aten/kernels.h"

namespace at::autocast {  // PyTorch's macros name things in here without a qualifier
namespace {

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
  PINION_FP32(binary_cross_entropy)  // CUDA's autocast rejects it; the CPU's also uses fp32
}

}  // namespace
}  // namespace at::autocast

namespace pinion {

void register_autocast(torch::Library& aten, torch::Library& all) {
  all.fallback(torch::CppFunction::makeFallthrough());
  at::autocast::register_policies(aten);
}

}  // namespace pinion
