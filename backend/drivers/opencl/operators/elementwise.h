// The elementwise kernel, as a step of other operators.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <type_traits>

#include "call.h"
#include "formulas.h"

namespace pinion::drivers::opencl::operators {

// A row of kFormulas. A name that is not there does not compile.
struct FormulaName {
  // NOLINTNEXTLINE(misc-explicit-constructor): a name serves wherever a formula is asked for.
  consteval FormulaName(const char* name) : formula(&kFormulas[0]) {
    while (std::string_view(formula->name) != name) {
      ++formula;
    }
  }

  const Formula* formula;
};

inline PinionValue value_of(const PinionValue& value) {
  return value;
}

inline PinionValue value_of(const PinionTensor& tensor) {
  PinionValue value{};
  value.kind = PINION_VALUE_TENSOR;
  value.tensor = &tensor;
  return value;
}

template <class Number>
  requires std::is_arithmetic_v<Number>
PinionValue value_of(Number number) {
  PinionValue value{};
  value.kind = std::is_integral_v<Number> ? PINION_VALUE_INTEGER : PINION_VALUE_REAL;
  value.integer = std::is_integral_v<Number> ? static_cast<int64_t>(number) : 0;
  value.real = static_cast<double>(number);
  return value;
}

void launch_formula(const Queue& queue, const Formula& formula, const PinionTensor& result,
                    std::span<const PinionValue> arguments);

// Each argument is a number, or a tensor that is broadcast as in walk_over().
template <class... Arguments>
void compute(const Call& call, FormulaName name, const PinionTensor& result,
             const Arguments&... arguments) {
  launch_formula(call.queue, *name.formula, result, std::array{value_of(arguments)...});
}

}  // namespace pinion::drivers::opencl::operators
