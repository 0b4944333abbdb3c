// How ATen's operators relate to each other, derived from the dispatcher's schemas and kernels.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace pinion {

inline constexpr auto kStructuredComposite =
    c10::DispatchKey::CompositeExplicitAutogradNonFunctional;

inline std::vector<c10::OperatorHandle> aten_operators() {
  std::vector<c10::OperatorHandle> operators;
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (const auto op =
            name.getNamespace() == "aten" ? dispatcher.findSchema(name) : std::nullopt) {
      operators.push_back(*op);
    }
  }
  return operators;
}

inline std::optional<c10::DispatchKey> explicit_composite(const c10::OperatorHandle& op) {
  for (const auto key : {kStructuredComposite, c10::DispatchKey::CompositeExplicitAutograd}) {
    if (op.hasKernelForDispatchKey(key)) {
      return key;
    }
  }
  return std::nullopt;
}

// The name that the plain, in-place and out= forms share: "aten::add" for "aten::add_".
inline std::string_view base_name(const c10::FunctionSchema& schema) {
  std::string_view name = schema.name();
  name.remove_suffix(name.ends_with('_') && !name.ends_with("__") ? 1 : 0);
  return name;
}

// The input arguments: all but the out arguments of an out= form.
inline std::span<const c10::Argument> inputs_of(const c10::FunctionSchema& schema) {
  const auto& arguments = schema.arguments();
  return {arguments.begin(), std::ranges::find_if(arguments, std::mem_fn(&c10::Argument::is_out))};
}

inline bool has_outs(const c10::FunctionSchema& schema) {
  return inputs_of(schema).size() < schema.arguments().size();
}

inline bool have_same_inputs(const c10::FunctionSchema& one, const c10::FunctionSchema& other) {
  return std::ranges::equal(inputs_of(one), inputs_of(other),
                            [](const c10::Argument& a, const c10::Argument& b) {
                              return a.name() == b.name() && *a.type() == *b.type();
                            });
}

}  // namespace pinion
