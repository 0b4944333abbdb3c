// Launches one of Pinion's kernels on tensors: by the device's driver, or else by the CPU in place.
#pragma once

#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

#include "backend/runtime/runtime.h"

namespace pinion {

// Take each tensor's address with read() or write(), and then call run() once.
class LaunchContext {
 public:
  // The race checker reports the accesses under `race_name`. A kernel that runs inside an operator
  // needs none, as the checker observes the operator's arguments.
  explicit LaunchContext(at::Device device, const char* race_name = nullptr);

  // Null on the CPU, and for `cuda` tensors in a build without the cuda driver.
  [[nodiscard]] const Driver* driver() const { return has_driver_ ? &stream().driver() : nullptr; }
  // Both throw for `cuda` tensors in a build without the cuda driver.
  [[nodiscard]] Runtime& runtime() const;
  [[nodiscard]] const Stream& stream() const;
  [[nodiscard]] bool cpu_addressable() const { return cpu_addressable_; }

  // Null for an undefined tensor. A GPU reads a CPU tensor in place, which must be pinned. The
  // memory is not reused before the kernel ends, even if a growing map replaces it meanwhile.
  const void* read(const at::Tensor& tensor) { return use(tensor, false); }
  void* write(const at::Tensor& tensor) { return const_cast<void*>(use(tensor, true)); }
  // The address of a copy on the device, if the tensor is elsewhere.
  const void* upload(const at::Tensor& tensor);

  // `by_driver` may be null. Returns false if nothing has run, and the caller must stage the call.
  template <class Function, class Request, class OnCpu>
  bool run(const char* name, Function* by_driver, const Request& request, const OnCpu& on_cpu) {
    if (!has_driver_) {
      return cpu_addressable_ && (on_cpu(), true);
    }
    report_accesses();  // after the uploads, as each of those waits for the work before it
    const bool has_run = runtime().launch(stream(), name, by_driver, on_cpu, &request);
    finish();
    return has_run;
  }

  // Call this after a launch that did not go through run().
  void finish() const;

 private:
  const void* use(const at::Tensor& tensor, bool written);
  const void* map_pinned(const at::Tensor& tensor);
  void report_accesses() const;

  at::Device device_;
  const char* race_name_;
  bool has_driver_;
  bool cpu_addressable_;
  bool must_wait_ = false;
  std::vector<at::Tensor> uploads_;
  std::vector<std::pair<at::Tensor, bool>> accesses_;  // each with whether it is written
};

}  // namespace pinion
