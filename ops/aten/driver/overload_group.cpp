#include "ops/aten/driver/overload_group.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <string_view>

#include "ops/aten/boxed_tensors.h"
#include "ops/aten/schemas.h"

namespace pinion {
namespace {

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

bool is_norm(std::string_view op) {
  return op.starts_with("_fused_rms_norm") ||
         (op.starts_with("native_") && (op.ends_with("_norm") || op.ends_with("_norm_backward")));
}

bool is_attention(std::string_view op) {
  return op.starts_with("_scaled_dot_product_flash_attention_for_cpu");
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
  if (type->kind() == c10::TypeKind::GeneratorType) {
    return Role::kGenerator;
  }
  if (type->kind() != c10::TypeKind::TensorType) {
    return name == "dim" ? Role::kDim : (name == "keepdim" ? Role::kKeepDim : Role::kOther);
  }
  if ((is_norm(op) && !is_among(name, {"input", "grad_out"})) ||
      (is_attention(op) && is_among(name, {"attn_mask", "logsumexp"}))) {
    return Role::kParameter;
  }
  if (is_among(name, {"state_steps", "lr", "grad_scale", "found_inf", "inv_scale"})) {
    return Role::kCounter;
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
  if (op == "_index_put_impl") {
    return Pattern::kPuts;
  }
  if (is_among(op, {"convolution", "convolution_backward"})) {
    return Pattern::kConvolves;
  }
  if (is_norm(op) || is_attention(op)) {
    return is_norm(op) ? Pattern::kNorm : Pattern::kAttends;
  }
  return schema.argumentIndexWithName("dtype") ? Pattern::kConverts : Pattern::kGeneral;
}

std::array<std::optional<c10::OperatorHandle>*, 3> each_of(Forms& forms) {
  return {&forms.plain, &forms.in_place, &forms.out};
}

// Why an operator without a shape rule cannot take its shapes from its `meta` kernel, or null.
const char* lack_of_static_results(Forms forms) {
  const auto is_tensor = [](const c10::Argument& argument) {
    return argument.type()->kind() == c10::TypeKind::TensorType && argument.alias_info() == nullptr;
  };
  const auto has_kernel = [](const auto* form) { return *form && has_cpu_kernel(**form); };
  if (std::ranges::none_of(each_of(forms), has_kernel)) {
    return "it is made of other operators, so list those";
  }
  if (!forms.plain || (forms.in_place && forms.in_place->hasTag(at::Tag::inplace_view))) {
    return "it has no form that returns new tensors";
  }
  const c10::FunctionSchema& schema = forms.plain->schema();
  if (forms.plain->hasTag(at::Tag::nondeterministic_seeded)) {
    return "it is random, and not among the random operators that the manual names";
  }
  if (forms.plain->hasTag(at::Tag::dynamic_output_shape)) {
    return "the sizes of its results depend on the data";
  }
  if (std::ranges::any_of(schema.arguments(),
                          [&](auto& each) { return is_written(schema, each); }) ||
      (forms.in_place && forms.in_place->schema().returns().size() != schema.returns().size())) {
    return "it writes to more than its first argument";
  }
  const bool maps_tensors = !schema.returns().empty() &&
                            std::ranges::all_of(schema.returns(), is_tensor) &&
                            std::ranges::any_of(schema.arguments(), is_tensor);
  return maps_tensors ? nullptr : "it does not make new tensors from a tensor";
}

// Sets the group's forms, name and shape rule. Returns why the operator cannot be listed, or null.
const char* choose_forms(OverloadGroup& group, const c10::OperatorHandle& named) {
  Forms& forms = group;
  forms = forms_of(named);
  if (!forms.plain && shape_rules().contains(name_of(named)) && !named.schema().is_mutable()) {
    forms.plain = named;  // an implicit composite that does have a derivative
  }
  group.name = name_of(forms.plain);
  if (forms.structured()) {
    return nullptr;
  }
  for (const auto* form : each_of(forms)) {
    if (const auto rule = shape_rules().find(name_of(*form));
        rule != shape_rules().end() && !group.shapes) {
      std::tie(group.name, group.shapes) = *rule;
    }
  }
  const char* lack = group.shapes ? nullptr : lack_of_static_results(forms);
  if (!group.shapes && lack == nullptr && forms.plain) {
    group.shapes = meta_rule(*forms.plain);
  }
  // The other forms are composites, which call one of these.
  for (auto* form : each_of(forms)) {
    if (*form && name_of(*form) != group.name && !has_cpu_kernel(**form)) {
      form->reset();
    }
  }
  return lack;
}

void describe_arguments(OverloadGroup& group, const c10::FunctionSchema& schema) {
  const std::string_view op = base_name(schema).substr(std::string_view("aten::").size());
  const bool pointwise =
      schema.returns().size() == 1 && std::ranges::any_of(each_of(group), [](const auto* form) {
        return *form && (*form)->hasTag(at::Tag::pointwise);
      });
  group.pattern = pattern_of(op, schema, pointwise);
  // Only the operator itself knows which dtypes its further tensors should have.
  const bool unknown_types =
      group.shapes && !shape_rules().contains(group.name) && group.pattern == Pattern::kGeneral;
  for (const c10::Argument& argument : inputs_of(schema)) {
    const bool is_result = group.roles.empty() && !schema.returns().empty();
    group.updated.push_back(is_written(schema, argument) && !is_result &&
                            !op.ends_with("_backward"));
    const Role role = role_of(op, argument);
    const bool is_first = std::ranges::count(group.roles, Role::kOperand) == 0;
    group.roles.push_back(role == Role::kOperand && unknown_types && !is_first ? Role::kOther
                                                                               : role);
  }
  group.random = op == "native_dropout" || std::ranges::count(group.roles, Role::kGenerator) > 0;
  // Converting a whole table would cost more than moving its rows, and the other results depend on
  // the dtype's own range or spacing.
  group.widens = !unknown_types && !schema.argumentIndexWithName("index") &&
                 !is_among(op, {"index", "_index_put_impl", "nan_to_num", "nextafter", "uniform"});
}

// Returns why the entry cannot be used, or nothing.
std::optional<std::string> resolve(OverloadGroup& group, std::string name) {
  if (group.entry.kernel == nullptr || group.entry.types == 0) {
    return "it has no kernel, or no types";
  }
  if (is_among(name, {"aten::index_put", "aten::index_put_"})) {
    name = "aten::_index_put_impl_";  // which they call
  }
  const auto named = name.starts_with("aten::") ? find_operator(name) : std::nullopt;
  if (!named) {
    return "there is no such operator. Names look like 'aten::add.Tensor'";
  }
  if (const char* lack = choose_forms(group, *named)) {
    return std::string("that cannot be listed: ") + lack;
  }
  describe_arguments(group, find_operator(group.name).value_or(*named).schema());
  return std::nullopt;
}

}  // namespace

Listing listing_of(const Driver& driver) {
  Listing listing;
  for (const PinionOperator& entry : driver.operators()) {
    const std::string name = entry.name != nullptr ? entry.name : "";
    OverloadGroup group;
    group.entry = entry;
    std::optional<std::string> fault = resolve(group, name);
    if (fault && (driver.api().abi_minor > PINION_ABI_MINOR ||
                  (name.starts_with("aten::") && !find_operator(name)))) {
      listing.unknown.push_back(name);
      continue;
    }
    if (!fault && std::ranges::count(listing.groups, group.name, &OverloadGroup::name) > 0) {
      fault = "a form of it is listed already, and one kernel serves all forms";
    }
    TORCH_CHECK(!fault, "cannot use the driver '", driver.api().name, "': it lists the operator '",
                name, "', but ", fault.value_or(""));
    group.label = std::string(driver.api().name) + " kernel: " + group.name;
    group.casts = driver.api().copy_strided != nullptr;
    listing.groups.push_back(std::move(group));
  }
  return listing;
}

}  // namespace pinion
