#include "ops/aten/on_cpu.h"

#include <algorithm>

#include "backend/torch/compat.h"
#include "backend/torch/cpu_redirect.h"
#include "backend/torch/guard.h"
#include "backend/torch/process_state.h"
#include "backend/torch/race_check.h"
#include "backend/torch/sync_check.h"
#include "ops/aten/aliases.h"

namespace pinion {
namespace {

void check_addressable(c10::Device device) {
  TORCH_CHECK(device.type() == kDeviceType && !is_opaque(device), "the CPU cannot address ", device,
              "; copy the tensor with .cpu()");
}

void report_accesses(std::span<const at::Tensor> tensors, bool writes) {
  if (race_check::active()) {
    race_check::Call call("a compiled graph");
    for (const at::Tensor& tensor : tensors) {
      call.access(tensor, &current_stream(tensor.device()), writes);
    }
  }
}

}  // namespace

at::Tensor cpu_alias(const at::Tensor& tensor) {
  check_addressable(tensor.device());
  return Aliases().alias(tensor, Access::kUpdate);
}

std::vector<at::Tensor> call_on_cpu(c10::Device device, std::span<const at::Tensor> tensors,
                                    const std::vector<int64_t>& written, bool waits,
                                    const CpuFunction& function) {
  check_addressable(device);
  const sync_check::Declared declared(waits ? "a compiled graph that needs a value or a copy" : "");
  Aliases aliases;
  std::vector<at::Tensor> values;
  values.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    check_addressable(tensor.device());
    values.push_back(aliases.alias(tensor, Access::kUpdate));
  }
  report_accesses(tensors, false);
  for (const int64_t position : written) {
    report_accesses(tensors.subspan(position, 1), true);
  }
  {
    const CpuRedirect redirect(device);
    values = function(std::move(values));
  }
  aliases.write_back();
  for (at::Tensor& value : values) {
    value = aliases.adopt(value, device);
    const auto is_base = [&](const at::Tensor& input) { return input.is_alias_of(value); };
    if (race_check::active() && std::ranges::none_of(tensors, is_base)) {
      report_accesses({&value, 1}, true);
    }
  }
  if (waits && race_check::active()) {
    race_check::stream_awaited(kHostStream, &current_stream(device));
  }
  return values;
}

void run_as_kernel(const std::string& name, const std::vector<at::Tensor>& tensors, bool writes,
                   const std::function<void()>& function) {
  std::optional<race_check::Call> call;
  if (race_check::active()) {
    call.emplace(race_check::kept_for_ever(name));
    for (const at::Tensor& tensor : tensors) {
      call->access(tensor, &current_stream(resolve_device()), writes);
    }
  }
  const race_check::Unobserved unobserved;
  function();
}

}  // namespace pinion
