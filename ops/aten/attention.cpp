// Chooses the kernel of scaled_dot_product_attention, which would otherwise take its slow path.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <c10/core/GradMode.h>

#include "backend/torch/cuda_bridge.h"
#include "backend/torch/stand_in.h"
#include "ops/aten/kernels.h"

namespace pinion {
namespace {

bool vendor_supplies(const char* name) {
  return has_device_kernel(c10::Dispatcher::singleton().findSchemaOrThrow(name, ""));
}

int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double dropout, bool causal,
                         std::optional<double> scale, bool grouped) {
  // With the math back end enabled, CUDA takes every call, so any kernel will do.
  if (stand_in::active() && !at::globalContext().userEnabledMathSDP()) {
    at::_fused_sdp_choice(query, key, value, mask, dropout, causal, scale, grouped);  // may refuse
    return static_cast<int64_t>(at::SDPBackend::math);
  }
  if (vendor_supplies("aten::_fused_sdp_choice")) {
    return at::_fused_sdp_choice(query, key, value, mask, dropout, causal, scale, grouped);
  }
  const bool trains =
      c10::GradMode::is_enabled() && (query.requires_grad() || key.requires_grad() ||
                                      value.requires_grad() || (mask && mask->requires_grad()));
  if (vendor_supplies("aten::_scaled_dot_product_fused_attention_overrideable") &&
      (!trains ||
       vendor_supplies("aten::_scaled_dot_product_fused_attention_overrideable_backward")) &&
      query.dim() == 4 && !query.is_nested() && at::globalContext().userEnabledOverrideableSDP()) {
    return static_cast<int64_t>(at::SDPBackend::overrideable);
  }
  return runs_on_cuda() ? static_cast<int64_t>(at::SDPBackend::math)
                        : at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout,
                                                            causal, scale, grouped);
}

}  // namespace

void register_attention() {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention);
}

}  // namespace pinion
