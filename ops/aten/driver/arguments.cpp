#include "ops/aten/driver/arguments.h"

#include <ATen/Dispatch.h>
#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <ATen/ops/full.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "ops/aten/boxed_tensors.h"
#include "ops/aten/driver/subscript.h"
#include "ops/aten/driver_type.h"

namespace pinion {
namespace {

// Null unless the value is a tensor, or a list that starts with one.
const at::Tensor* first_tensor(const c10::IValue& value) {
  if (value.isTensorList() && !value.toListRef().empty()) {
    return &value.toListRef().front().toTensor();
  }
  return value.isTensor() && value.toTensor().defined() ? &value.toTensor() : nullptr;
}

const at::Tensor* first_operand(const OverloadGroup& group, Values arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (const at::Tensor* tensor = first_tensor(arguments[i]);
        tensor != nullptr && group.roles[i] == Role::kOperand) {
      return tensor;
    }
  }
  return nullptr;
}

bool converts_operands(const OverloadGroup& group) {
  return group.pattern == Pattern::kConverts || group.pattern == Pattern::kJoins ||
         group.pattern == Pattern::kLoss;
}

double rounded_to(at::ScalarType type, double number) {
  const auto single = static_cast<float>(number);
  return type == at::kHalf ? float{c10::Half(single)} : float{c10::BFloat16(single)};
}

// Converts the number to a double for a floating type, and else to an integer. Returns nothing if
// the type cannot represent it, as some CPU kernels then raise and others wrap around.
std::optional<at::Scalar> fitted(const at::Scalar& number, at::ScalarType type) {
  if (number.isComplex()) {
    return std::nullopt;
  }
  const double real = number.toDouble();
  const bool floating = at::isFloatingType(type);
  const bool whole = number.isIntegral(/*includeBool=*/true) && number.type() != at::kUInt64;
  const bool fits =
      AT_DISPATCH_ALL_TYPES_AND3(at::kHalf, at::kBFloat16, at::kBool, type, "fitted", [&] {
        const auto lowest = static_cast<double>(std::numeric_limits<scalar_t>::lowest());
        const auto highest = static_cast<double>(std::numeric_limits<scalar_t>::max());
        return (real >= lowest && real <= highest) || (floating && !std::isfinite(real));
      });
  if (!fits || !(floating || whole || (real == std::trunc(real) && std::abs(real) < 0x1p63))) {
    return std::nullopt;
  }
  return floating ? at::Scalar(real) : at::Scalar(number.toLong());
}

// Replaces masks with positions, and broadcasts the indices together, and any values with them.
bool broadcast_subscript(std::span<c10::IValue> arguments, bool puts) {
  const at::Tensor& self = arguments[0].toTensor();
  const std::optional<Subscript> subscript = Subscript::of(self, arguments[1]);
  if (!subscript || std::ranges::count(subscript->sizes, 0) > 0 ||
      subscript->sizes.size() > PINION_MAX_RANK) {
    return false;
  }
  c10::List<std::optional<at::Tensor>> list;
  for (const at::Tensor& index : subscript->indices) {
    list.push_back(index.defined() ? std::optional(index) : std::nullopt);
  }
  arguments[1] = list;
  if (puts) {
    arguments[2] = subscript->broadcast(self, arguments[2].toTensor());
  }
  return !puts || arguments[2].toTensor().defined();
}

class Normaliser {
 public:
  Normaliser(const OverloadGroup& group, at::ScalarType type, const at::Tensor& result,
             int64_t rank)
      : group_(group), type_(type), result_(result), rank_(rank) {}

  bool convert(Role role, c10::IValue& value) const {
    if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) {
      value = c10::IValue();
      return true;
    }
    switch (role) {
      case Role::kOperand:
        return operand(value);
      case Role::kSelector:
        return value.toTensor().scalar_type() == at::kBool && element(value, at::kBool);
      case Role::kIndex:
        return index(value);
      case Role::kParameter:
        // In evaluation, batch norm saves empty statistics.
        value = value.toTensor().numel() > 0 ? value.toTensor().to(at::toOpMathType(type_))
                                             : c10::IValue();
        return true;
      case Role::kCounter:
        if (value.isTensor() && value.toTensor().is_cpu()) {
          value = value.toTensor().item<double>();
        }
        replace_tensors(value, [](const at::Tensor& tensor) { return tensor.to(at::kFloat); });
        return true;
      case Role::kGenerator:
        value = c10::IValue();
        return true;
      case Role::kScalar:
        return number(value, value.toScalar(), type_);
      case Role::kDim:
        wrap(value);
        return true;
      case Role::kKeepDim:
        value = true;
        return true;
      case Role::kDtype: {
        const std::optional<PinionType> type = driver_type(value.toScalarType());
        value = int64_t{type.value_or(PINION_TYPE_BYTES)};
        return type.has_value();
      }
      default:
        return true;
    }
  }

 private:
  bool number(c10::IValue& value, const at::Scalar& given, at::ScalarType type) const {
    const std::optional<at::Scalar> number = fitted(given, type);
    if (!number) {
      return false;
    }
    // The CPU compares in the tensor's type, and does other arithmetic on halves in float.
    const bool rounds = group_.pattern == Pattern::kPredicate && at::isReducedFloatingType(type);
    value = rounds ? at::Scalar(rounded_to(type, number->toDouble())) : *number;
    return true;
  }

  // Converts an operand of an elementwise operator. A CPU operand is always zero-dimensional.
  bool element(c10::IValue& value, at::ScalarType type) const {
    if (value.toTensor().is_cpu()) {
      if (!number(value, at::native::_local_scalar_dense_cpu(value.toTensor()), type)) {
        return false;
      }
      if (group_.takes(PINION_OPERATOR_NUMBERS)) {
        return true;
      }
      const at::Scalar given = value.toScalar();
      if (at::isReducedFloatingType(type) &&
          rounded_to(type, given.toDouble()) != given.toDouble()) {
        return false;
      }
      value = at::full(group_.takes(PINION_OPERATOR_STRIDED) ? at::IntArrayRef() : result_.sizes(),
                       given, result_.options().dtype(type));
    } else if (value.toTensor().scalar_type() != type) {
      value = value.toTensor().to(type);
    }
    if (!group_.takes(PINION_OPERATOR_STRIDED) && value.toTensor().sizes() != result_.sizes()) {
      value = value.toTensor().expand(result_.sizes());
    }
    return true;
  }

  bool operand(c10::IValue& value) const {
    if (group_.elementwise()) {
      return element(value, type_);
    }
    if (group_.pattern == Pattern::kJoins) {
      std::vector<at::Tensor> parts = value.toTensorVector();
      std::erase_if(parts, [](const at::Tensor& part) { return part.numel() == 0; });
      value = parts;
    }
    const bool converts = converts_operands(group_);
    bool alike = true;
    replace_tensors(value, [&](const at::Tensor& tensor) {
      const bool same = tensor.scalar_type() == type_;
      alike &= same || converts;
      return same || !converts ? tensor : tensor.to(type_);
    });
    return alike;
  }

  static bool index(c10::IValue& value) {
    if (value.isList()) {
      return true;  // broadcast_subscript() has done it
    }
    if (value.toTensor().scalar_type() == at::kInt) {
      value = value.toTensor().to(at::kLong);
    }
    return value.toTensor().scalar_type() == at::kLong;
  }

  void wrap(c10::IValue& value) const {
    if (value.isInt()) {
      value = c10::maybe_wrap_dim(value.toInt(), rank_);
      return;
    }
    std::vector<int64_t> dims = value.toIntVector();
    for (int64_t& dim : dims) {
      dim = c10::maybe_wrap_dim(dim, rank_);
    }
    value = dims;
  }

  const OverloadGroup& group_;
  at::ScalarType type_;
  const at::Tensor& result_;
  int64_t rank_;  // of the tensor that `dim` arguments refer to
};

}  // namespace

at::ScalarType working_type(const OverloadGroup& group, Values arguments,
                            const at::Tensor& result) {
  if (!group.elementwise()) {
    const at::Tensor* operand = first_operand(group, arguments);
    return (!converts_operands(group) && operand != nullptr ? *operand : result).scalar_type();
  }
  const bool predicate = group.pattern == Pattern::kPredicate;
  at::native::ResultTypeState types;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (const at::Tensor* tensor = first_tensor(arguments[i])) {
      types = at::native::update_result_type_state(*tensor, types);
    } else if (predicate && group.roles[i] == Role::kScalar) {
      types = at::native::update_result_type_state(arguments[i].toScalar(), types);
    }
  }
  // The result of sin(integers) is wider than its operand, and that of add_() may be narrower.
  const at::ScalarType promoted = at::native::result_type(types);
  return predicate ? promoted : c10::promoteTypes(promoted, result.scalar_type());
}

bool normalise(const OverloadGroup& group, std::span<c10::IValue> arguments, at::ScalarType type,
               const at::Tensor& result) {
  const at::Tensor* operand = first_operand(group, arguments);
  const bool by_result = group.pattern == Pattern::kJoins || operand == nullptr;
  const Normaliser normaliser(group, type, result, (by_result ? result : *operand).dim());
  if (arguments.size() > 1 && arguments[1].isOptionalTensorList() &&
      !broadcast_subscript(arguments, group.pattern == Pattern::kPuts)) {
    return false;
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!normaliser.convert(group.roles[i], arguments[i])) {
      return false;
    }
  }
  if (group.pattern == Pattern::kAddsTo) {
    arguments[0] = arguments[0].toTensor().expand(result.sizes());
  } else if (group.pattern == Pattern::kLoss) {
    const auto both = at::expand_outplace({arguments[0].toTensor(), arguments[1].toTensor()});
    std::ranges::copy(both, arguments.begin());
  } else if (group.pattern == Pattern::kConvolves) {
    const bool backward = arguments.back().isList();  // which has `bias_sizes` before `stride`
    for (c10::IValue& value : arguments.subspan(backward ? 4 : 3)) {
      if (value.isIntList() && value.toListRef().size() == 1) {
        value = std::vector(operand->dim() - 2, value.toListRef()[0].toInt());
      }
    }
  } else if (group.pattern == Pattern::kAttends) {
    const size_t query =
        arguments[3].isTensor() ? 1 : 0;  // the backward pass starts with a gradient
    at::DimVector scores(arguments[query].toTensor().sizes());
    scores[3] = arguments[query + 1].toTensor().size(2);
    replace_tensors(arguments[arguments.size() - 2],
                    [&](const at::Tensor& mask) { return mask.expand(scores); });
  }
  return true;
}

at::Tensor with_kept_dims(const OverloadGroup& group, Values arguments, const at::Tensor& result) {
  if (std::ranges::count(group.roles, Role::kKeepDim) == 0 || !result.defined() ||
      result.dim() == arguments[0].toTensor().dim()) {
    return result;
  }
  const size_t place = std::ranges::find(group.roles, Role::kDim) - group.roles.begin();
  const c10::IValue dim = place < arguments.size() ? arguments[place] : c10::IValue();
  const std::vector<int64_t> dims =
      dim.isInt() ? std::vector{dim.toInt()}
                  : (dim.isNone() ? std::vector<int64_t>() : dim.toIntVector());
  at::Tensor kept = result;
  for (int64_t each = 0; each < arguments[0].toTensor().dim(); ++each) {
    if (dims.empty() || std::ranges::count(dims, each) > 0) {
      kept = kept.unsqueeze(each);
    }
  }
  return kept;
}

}  // namespace pinion
