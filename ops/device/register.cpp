#include "ops/device/register.h"

#include <torch/library.h>

#include <algorithm>
#include <mutex>

#include "backend/torch/autograd_threads.h"
#include "backend/torch/cuda_bridge.h"
#include "backend/torch/process_state.h"
#include "backend/torch/registration.h"
#include "ops/aten/kernels.h"
#include "ops/aten/parts/rules.h"
#include "ops/aten/routing.h"

namespace pinion {
namespace {

bool cpu_addresses_all() {
  return std::ranges::all_of(runtime().devices(), &Device::cpu_addressable);
}

void register_kernels() {
  torch::Library& aten = make_library("aten", c10::DispatchKey::PrivateUse1);
  register_factories(aten);
  register_views(aten);
  register_storage_ops(aten);
  register_copy(aten);
  register_data_assignment(aten);
  register_data_assignment(make_library("aten", c10::DispatchKey::AutogradPrivateUse1));
  register_attention();
  if (!runs_on_cuda()) {
    register_recurrent_cells(make_library("aten", c10::DispatchKey::CompositeImplicitAutograd));
  }
  register_autocast(make_library("aten", c10::DispatchKey::AutocastPrivateUse1),
                    make_library("_", c10::DispatchKey::AutocastPrivateUse1));
  register_collectives(make_library("c10d", c10::DispatchKey::PrivateUse1));
  register_collectives(make_library("c10d", c10::DispatchKey::SparsePrivateUse1));
  Shortcuts shortcuts;
  if (!cpu_addresses_all()) {
    add_fills(shortcuts);
    // Ours check indices on the host, which waits for the stream. PyTorch's CUDA kernels do not.
    if (!runs_on_cuda()) {
      add_row_ops(shortcuts);
      register_item(aten);
    }
  }
  const Offers offers = offers_for(runtime().driver());
  if (offers.contains("aten::_fused_rms_norm") ||
      offers.contains("aten::_fused_rms_norm_backward")) {
    register_rms_norm_gradient();
  }
  register_fallback(offers, shortcuts);
  // These keys' fallbacks resolve their bit with a copy, so _copy_from would recurse for ever.
  for (const c10::DispatchKey key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
    make_library("aten", key).impl("_copy_from", torch::CppFunction::makeFallthrough());
  }
}

}  // namespace

std::vector<std::string> register_quietly(const Options& options,
                                          const std::optional<std::string>& name) {
  install_backend(options, name, check_operators);
  static std::once_flag once;
  std::vector<std::string> warnings;
  std::call_once(once, [&] {
    register_kernels();
    if (torch_has_gpu() || runtime().cuda_extension() != nullptr) {
      warnings.emplace_back(
          "Pinion is now this process's only accelerator, so autograd on `cuda` tensors no longer "
          "works in it. To train on `cuda`, do not register: tables and pinned memory work "
          "without");
    }
    // A driver that is no newer than Pinion may have misspelt them.
    if (const Driver& driver = runtime().driver(); driver.api().abi_minor <= PINION_ABI_MINOR) {
      for (const std::string& unknown : unknown_operators(driver)) {
        warnings.push_back("The driver lists " + unknown +
                           ", which this PyTorch does not have, so that kernel is not used");
      }
    }
    const bool late = !autograd_knows_devices();
    if (late) {
      warnings.emplace_back(
          "register() was called after a backward(), so autograd has no threads for the device, "
          "and backward() on it works in this thread only. Register before the first backward()");
    }
    // An autograd thread would start its own team of compute threads, oversubscribing the cores.
    if (late || cpu_addresses_all()) {
      keep_backward_on_this_thread();
    }
  });
  return warnings;
}

void register_backend(const Options& options, const std::optional<std::string>& name) {
  for (const std::string& warning : register_quietly(options, name)) {
    TORCH_WARN(warning);
  }
}

}  // namespace pinion
