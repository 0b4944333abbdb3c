// The plain, in-place and out= forms of an operator.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <optional>
#include <string>

namespace pinion {

enum class Form : uint8_t { kPlain, kInPlace, kOut };

struct Forms {
  std::optional<c10::OperatorHandle> plain{};
  std::optional<c10::OperatorHandle> in_place{};
  std::optional<c10::OperatorHandle> out{};

  // Whether the plain form has a composite kernel that checks the arguments, allocates the results
  // and calls the out= form, which does the work.
  [[nodiscard]] bool structured() const;
};

// The operators that have this one's inputs, and its name apart from a final underscore.
Forms forms_of(const c10::OperatorHandle& op);

// By a name such as "aten::add.Tensor".
std::optional<c10::OperatorHandle> find_operator(const std::string& name);

// Empty if there is no operator.
std::string name_of(const std::optional<c10::OperatorHandle>& op);

inline bool has_cpu_kernel(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
}

}  // namespace pinion
