// Chooses the kernel of scaled_dot_product_attention, which would otherwise take its slow path.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <c10/core/GradMode.h>

#include "backend/torch/compat.h"
#include "backend/torch/cuda_bridge.h"
#include "backend/torch/stand_in.h"
#include "ops/aten/cuda_rules.h"
#include "ops/aten/kernels.h"

namespace pinion {
namespace {

bool vendor_supplies(const char* name) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  return has_device_kernel(op) && !is_always_ruled(op);
}

int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double dropout, bool causal,
                         std::optional<double> scale, bool grouped) {
  const bool trains =
      c10::GradMode::is_enabled() && (query.requires_grad() || key.requires_grad() ||
                                      value.requires_grad() || (mask && mask->requires_grad()));
  const auto choose_for_cpu = [&] {
    return at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout, causal, scale,
                                             grouped);
  };
  // CUDA's choice shows in a refusal, and in that only its math has a second derivative. A
  // checkpoint's two passes, of which only one trains, must also draw the same dropout.
  if (const bool has_math = at::globalContext().userEnabledMathSDP();
      stand_in::active() && (trains || dropout > 0 || !has_math)) {
    const auto math = static_cast<int64_t>(at::SDPBackend::math);
    if (at::_fused_sdp_choice(query, key, value, mask, dropout, causal, scale, grouped) == math) {
      return math;
    }
    const int64_t own = has_math ? choose_for_cpu() : math;
    const bool is_eager = compat::is_plain(query) && !query.is_nested();
    return own == math && is_eager ? static_cast<int64_t>(at::SDPBackend::overrideable) : own;
  }
  if (vendor_supplies("aten::_fused_sdp_choice")) {
    return at::_fused_sdp_choice(query, key, value, mask, dropout, causal, scale, grouped);
  }
  if (vendor_supplies("aten::_scaled_dot_product_fused_attention_overrideable") &&
      (!trains ||
       vendor_supplies("aten::_scaled_dot_product_fused_attention_overrideable_backward")) &&
      query.dim() == 4 && !query.is_nested() && at::globalContext().userEnabledOverrideableSDP()) {
    return static_cast<int64_t>(at::SDPBackend::overrideable);
  }
  return runs_on_cuda() ? static_cast<int64_t>(at::SDPBackend::math) : choose_for_cpu();
}

}  // namespace

void register_attention() {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention);
}

}  // namespace pinion
