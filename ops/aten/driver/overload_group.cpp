#include "ops/aten/driver/overload_group.h"

#include <algorithm>
#include <initializer_list>
#include <map>
#include <string_view>

#include "ops/aten/schemas.h"

namespace pinion {
namespace {

using Forms = std::multimap<std::string_view, c10::OperatorHandle>;  // by base_name()

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

bool has_cpu_kernel(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
}

// The dispatcher does not mark structured operators. Their plain form has a composite kernel that
// allocates the results and calls the out= form, which does the work.
bool is_structured(const OverloadGroup& group) {
  return group.plain && group.out && group.name != "aten::narrow_copy" &&
         group.plain->hasKernelForDispatchKey(kStructuredComposite) &&
         (has_cpu_kernel(*group.out) || !explicit_composite(*group.out));
}

Role role_of(std::string_view op, const c10::Argument& argument) {
  const std::string& name = argument.name();
  c10::TypePtr type = argument.real_type();
  while (!type->containedTypes().empty()) {  // of a list or an optional
    type = type->containedType(0);
  }
  if (type->kind() == c10::TypeKind::NumberType) {
    return Role::kScalar;
  }
  if (type->kind() == c10::TypeKind::ScalarTypeType) {
    return Role::kDtype;
  }
  if (type->kind() != c10::TypeKind::TensorType) {
    return name == "dim" ? Role::kDim : (name == "keepdim" ? Role::kKeepDim : Role::kOther);
  }
  if (is_among(name, {"condition", "mask"})) {
    return Role::kSelector;
  }
  if (is_among(name, {"index", "indices"}) || (name == "target" && op.starts_with("nll_loss"))) {
    return Role::kIndex;
  }
  return is_among(name, {"pivots", "LU_pivots", "weights"}) ? Role::kOther : Role::kOperand;
}

Pattern pattern_of(std::string_view op, const c10::FunctionSchema& schema, bool tagged_pointwise) {
  if (is_among(op, {"eq", "ne", "lt", "le", "gt", "ge", "isnan", "isneginf", "isposinf", "signbit",
                    "logical_and", "logical_not", "logical_or", "logical_xor"})) {
    return Pattern::kPredicate;
  }
  // Some versions of PyTorch do not tag these operators as pointwise.
  if (tagged_pointwise || is_among(op, {"elu",
                                        "elu_backward",
                                        "gelu",
                                        "hardshrink",
                                        "hardshrink_backward",
                                        "hardsigmoid",
                                        "hardsigmoid_backward",
                                        "hardswish",
                                        "hardswish_backward",
                                        "hardtanh",
                                        "hardtanh_backward",
                                        "leaky_relu",
                                        "leaky_relu_backward",
                                        "mish",
                                        "mse_loss_backward",
                                        "softplus",
                                        "softplus_backward",
                                        "softshrink",
                                        "softshrink_backward",
                                        "threshold"})) {
    return Pattern::kElementwise;
  }
  if (is_among(op, {"mse_loss", "smooth_l1_loss"})) {
    return Pattern::kLoss;
  }
  if (is_among(op, {"addmm", "addmv", "baddbmm", "_addmm_activation"})) {
    return Pattern::kAddsTo;
  }
  if (op == "cat") {
    return Pattern::kJoins;
  }
  return schema.argumentIndexWithName("dtype") ? Pattern::kConverts : Pattern::kGeneral;
}

// Returns why the entry cannot be used, or nothing.
std::optional<std::string> resolve(OverloadGroup& group, const Forms& all) {
  if (group.entry.kernel == nullptr || group.entry.types == 0) {
    return "it has no kernel, or no types";
  }
  const auto named = std::ranges::find(
      all, group.entry.name, [](auto& form) { return c10::toString(form.second.operator_name()); });
  if (named == all.end()) {
    return "this PyTorch has no such operator. Names look like 'aten::add.Tensor'";
  }
  const c10::FunctionSchema& schema = named->second.schema();
  bool pointwise = false;
  for (auto [each, end] = all.equal_range(named->first); each != end; ++each) {
    const c10::OperatorHandle& op = each->second;
    // Without a kernel for the CPU, an implicit composite has no derivative of its own.
    const bool replaceable = has_cpu_kernel(op) || !op.hasKernelForDispatchKey(
                                                       c10::DispatchKey::CompositeImplicitAutograd);
    if (replaceable && have_same_inputs(op.schema(), schema)) {
      const bool in_place = op.schema().name() != named->first;
      (has_outs(op.schema()) ? group.out : (in_place ? group.in_place : group.plain)) = op;
      pointwise |= op.hasTag(at::Tag::pointwise);
    }
  }
  group.name = c10::toString(group.plain.value_or(named->second).operator_name());
  group.shapes = shape_rule(group.name);
  if (group.shapes == nullptr && !is_structured(group)) {
    return "it is not a structured operator, nor one of " + names_with_shape_rules();
  }
  const std::string_view op = named->first.substr(std::string_view("aten::").size());
  group.pattern = pattern_of(op, schema, pointwise);
  for (const c10::Argument& argument : inputs_of(schema)) {
    group.roles.push_back(role_of(op, argument));
  }
  return std::nullopt;
}

}  // namespace

std::vector<OverloadGroup> overload_groups_of(const Driver& driver) {
  std::vector<OverloadGroup> groups;
  if (driver.operators().empty()) {
    return groups;
  }
  Forms all;
  for (const c10::OperatorHandle& op : aten_operators()) {
    all.emplace(base_name(op.schema()), op);
  }
  for (const PinionOperator& entry : driver.operators()) {
    OverloadGroup group{.entry = entry};
    group.entry.name = entry.name != nullptr ? entry.name : "";
    std::optional<std::string> fault = resolve(group, all);
    if (!fault && std::ranges::count(groups, group.name, &OverloadGroup::name) > 0) {
      fault = "a form of it is listed already, and one kernel serves all forms";
    }
    TORCH_CHECK(!fault, "cannot use the driver '", driver.api().name, "': it lists the operator '",
                group.entry.name, "', but ", fault.value_or(""));
    group.label = std::string(driver.api().name) + " kernel: " + group.name;
    groups.push_back(std::move(group));
  }
  return groups;
}

}  // namespace pinion
