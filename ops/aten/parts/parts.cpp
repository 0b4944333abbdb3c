#include "ops/aten/parts/parts.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/native/Resize.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <cmath>
#include <exception>
#include <map>
#include <mutex>
#include <ranges>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "ops/aten/boxed_tensors.h"
#include "ops/aten/driver/compute.h"
#include "ops/aten/forms.h"
#include "ops/aten/parts/rules.h"
#include "ops/aten/schemas.h"

namespace pinion {
namespace {

// How one form of an operator is made of parts.
struct Recipe {
  Forms forms{};
  Form form = Form::kPlain;
  std::string name{};   // of its rule
  Rule rule = nullptr;  // null if only PyTorch may have one
  ShapeRule shapes = nullptr;
  bool writes = false;  // the rule is the in-place form's own
  // The lock of the recipes guards these two.
  mutable int64_t calls = 0;
  mutable std::string lacks{};
};

// Never destroyed, as autograd's threads may outlive static destructors.
struct Recipes {
  static constexpr size_t kMaxLacking = 1U << 14U;

  std::mutex mutex;  // guards the rest
  std::unordered_map<c10::OperatorName, Recipe> known;
  std::unordered_set<size_t> lacking;  // the signatures of calls for which a part was missing
  std::set<std::string> decomposed;
  Decompose decompose;  // set once
};

Recipes& recipes() {
  static auto& all = *new Recipes;
  return all;
}

Recipe make_recipe(const c10::OperatorHandle& op) {
  Recipe recipe{.forms = forms_of(op)};
  recipe.form = recipe.forms.in_place == op ? Form::kInPlace
                                            : (has_outs(op.schema()) ? Form::kOut : Form::kPlain);
  recipe.writes = recipe.form == Form::kInPlace && rule_for(name_of(op)) != nullptr;
  recipe.name = name_of(recipe.writes || recipe.form == Form::kPlain ? op : recipe.forms.plain);
  recipe.rule = rule_for(recipe.name);
  if (const auto found = shape_rules().find(recipe.name); found != shape_rules().end()) {
    recipe.shapes = found->second;
  }
  return recipe;
}

// Null if the operator has no rule.
const Recipe* recipe_for(const c10::OperatorHandle& op) {
  Recipes& all = recipes();
  const std::scoped_lock lock(all.mutex);
  auto found = all.known.find(op.operator_name());
  if (found == all.known.end()) {
    found = all.known.emplace(op.operator_name(), make_recipe(op)).first;
  }
  const Recipe& recipe = found->second;
  return recipe.rule != nullptr || all.decomposed.contains(recipe.name) ? &recipe : nullptr;
}

// A hash of all that may decide which parts a rule calls. Of a real number, that is only its sign,
// unless it is a small multiple of a half. So a learning rate may change without a new attempt.
size_t signature_of(size_t hash, Values values) {
  for (const c10::IValue& value : values) {
    if (const at::Tensor tensor = tensor_in(value); tensor.defined()) {
      hash = c10::get_hash(hash, tensor.sizes(), tensor.strides(), tensor.scalar_type());
    } else if (value.isList()) {
      hash = signature_of(hash + 1, {value.toListRef().data(), value.toListRef().size()});
    } else if (value.isDouble()) {
      const double real = value.toDouble();
      const bool special = std::isinf(real) || (std::abs(real) <= 16 && std::fmod(real, 0.5) == 0);
      hash = c10::get_hash(hash, special ? real : std::copysign(0.1, real));
    } else {
      const bool hashable = value.isInt() || value.isBool() || value.isString();
      hash = c10::hash_combine(hash, hashable ? c10::IValue::hash(value) : 0);
    }
  }
  return hash;
}

struct Attempt {
  const Recipe& recipe;
  Attempt* outer;
  bool probing = false;
  bool committed = false;
  std::string lacks{};  // the part that would have been staged
  std::exception_ptr failure{};
};

thread_local Attempt* attempt_now = nullptr;

// Leaves to the CPU's kernel whatever it may have to refuse, or to treat with more care.
bool is_ordinary(const c10::OperatorHandle& op, const Recipe& recipe, c10::Device device,
                 Values arguments) {
  const c10::FunctionSchema& schema = op.schema();
  const at::Tensor first = tensor_in(arguments[0]);
  bool ordinary = !first.defined() || first.numel() > 0;
  for (const Attempt* each = attempt_now; each != nullptr; each = each->outer) {
    ordinary &= each->recipe.name != recipe.name;
  }
  for (size_t i = 0; ordinary && i < arguments.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    const bool written = is_written(schema, argument);
    ordinary = all_tensors(arguments.subspan(i, 1), [&](const at::Tensor& tensor) {
      const auto apart = [&](const at::Tensor& other) {
        return &other == &tensor || !other.is_alias_of(tensor) ||
               (other.is_same(tensor) && op.hasTag(at::Tag::pointwise));
      };
      if (tensor.device() != device) {
        return tensor.is_cpu() && !written &&
               (tensor.dim() == 0 || arguments[i].isOptionalTensorList());
      }
      return is_describable(tensor) && (!written || arguments[i].isList() ||
                                        (at::has_internal_overlap(tensor) != at::MemOverlap::Yes &&
                                         all_tensors(arguments, apart)));
    });
  }
  // Copying a whole result back would undo another thread's writes to other elements.
  return ordinary && (recipe.writes || !patches_self(schema, arguments));
}

// PyTorch's own checks of a structured operator, and the layouts that it gives the results.
ResultShapes probe(Attempt& attempt, Values inputs) {
  torch::jit::Stack stack(inputs.begin(), inputs.end());
  attempt.probing = true;
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): a structured operator has this form.
  attempt.recipe.forms.plain->callBoxedForDispatchKey(kStructuredComposite, stack);
  attempt.probing = false;
  ResultShapes shapes;
  for (const c10::IValue& result : stack) {
    shapes.push_back(shape_of(result.toTensor()));
  }
  return shapes;
}

// A rule may return a view, an input, or another dtype than the CPU's kernel does. The backward
// pass may be staged although the forward pass was not, so it must get what the CPU would give.
at::Tensor conformed(const at::Tensor& result, const ResultShape& shape, Values taken) {
  if (shape.absent) {
    return {};
  }
  const auto apart = [&](const at::Tensor& other) { return !other.is_alias_of(result); };
  if (result.sizes() == at::IntArrayRef(shape.sizes) && result.scalar_type() == shape.type &&
      result.storage_offset() == 0 && all_tensors(taken, apart) &&
      (shape.strides.empty() ? result.is_contiguous()
                             : result.strides() == at::IntArrayRef(shape.strides))) {
    return result;
  }
  const at::Tensor own = shape.allocate(result.device());
  return own.numel() > 0 ? own.copy_(result.reshape(shape.sizes)) : own;
}

// Returns no results if the call is not for the rule.
Results compute_from_parts(Attempt& attempt, const c10::OperatorHandle& op, Values inputs) {
  const Recipe& recipe = attempt.recipe;
  const bool checked = recipe.shapes || recipe.forms.structured();
  const ResultShapes shapes =
      !checked ? ResultShapes() : (recipe.shapes ? recipe.shapes(inputs) : probe(attempt, inputs));
  if (checked && shapes.empty()) {
    return {};
  }
  Results results;
  if (recipe.rule != nullptr) {
    results = recipe.rule(inputs, shapes);
  } else {
    std::ranges::move(recipes().decompose(recipe.forms.plain.value_or(op), inputs),
                      std::back_inserter(results));
  }
  torch::jit::Stack taken(inputs.begin(), inputs.end());
  for (size_t i = 0; !recipe.writes && i < results.size(); ++i) {
    if (!results[i].defined()) {
      continue;
    }
    if (results[i].is_cpu()) {  // the rule has followed a CPU scalar among the arguments
      return {};
    }
    results[i] = conformed(results[i], checked ? shapes[i] : shape_of(results[i]), taken);
    taken.emplace_back(results[i]);
  }
  return results;
}

// Copies the results to the tensors that an in-place or out= form writes, which then replace them.
bool write_results(Values targets, bool resizes, Results& results) {
  for (size_t i = 0; i < targets.size(); ++i) {
    const at::Tensor& target = targets[i].toTensor();
    if (!results[i].defined() || target.dtype() != results[i].dtype() ||
        (!resizes && target.sizes() != results[i].sizes())) {
      return false;
    }
  }
  for (size_t i = 0; i < targets.size(); ++i) {
    const at::Tensor& target = targets[i].toTensor();
    if (resizes && at::native::resize_output(target, results[i].sizes())) {
      target.as_strided_(results[i].sizes(), results[i].strides());
    }
    results[i] = target.copy_(results[i]);
  }
  return true;
}

bool try_parts(Attempt& attempt, const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  const Values arguments = Values(stack).last(schema.arguments().size());
  const size_t count = inputs_of(schema).size();
  const Recipe& recipe = attempt.recipe;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);

  // Batch norm updates copies of its running statistics.
  const auto training = schema.argumentIndexWithName("training");
  const bool updates = training && arguments[*training].toBool();
  torch::jit::Stack inputs(arguments.begin(), arguments.begin() + static_cast<int64_t>(count));
  Results results;
  try {
    attempt_now = &attempt;
    const auto restore = c10::make_scope_exit([&] { attempt_now = attempt.outer; });
    for (size_t i = 0; updates && i < count; ++i) {
      if (is_written(schema, schema.arguments()[i])) {
        replace_tensors(inputs[i], [](const at::Tensor& tensor) { return tensor.clone(); });
      }
    }
    results = compute_from_parts(attempt, op, inputs);
  } catch (const c10::Error&) {
    if (attempt.committed) {
      throw;
    }
  }
  if (attempt.failure) {  // Python has turned it into a refusal
    std::rethrow_exception(attempt.failure);
  }
  const Values targets =
      recipe.form == Form::kInPlace ? arguments.first(1) : arguments.subspan(count);
  if (!attempt.lacks.empty() || results.empty() ||
      !(recipe.writes || write_results(targets, recipe.form == Form::kOut, results))) {
    return false;
  }
  for (size_t i = 0; updates && i < count; ++i) {
    copy_tensors(arguments[i], inputs[i]);
  }
  torch::jit::drop(stack, arguments.size());
  stack.insert(stack.end(), results.begin(), results.begin() + schema.returns().size());
  return true;
}

}  // namespace

void set_decompositions(std::set<std::string> names, Decompose decompose) {
  Recipes& all = recipes();
  const std::scoped_lock lock(all.mutex);
  if (!all.decompose) {
    all.decomposed = std::move(names);
    all.decompose = std::move(decompose);
  }
}

std::vector<ListedOperator> operators_with_parts() {
  std::map<std::string, ListedOperator> by_name;
  for (const c10::OperatorHandle& op : aten_operators()) {
    const Recipe* recipe = has_cpu_kernel(op) || rule_for(name_of(op)) ? recipe_for(op) : nullptr;
    if (recipe != nullptr) {
      ListedOperator& entry = by_name[recipe->name];
      entry.plain = recipe->writes ? "" : recipe->name;
      if (recipe->form != Form::kPlain) {
        (recipe->form == Form::kOut ? entry.out : entry.in_place) = name_of(op);
      }
      entry.dtypes = {at::kFloat};
      const std::scoped_lock lock(recipes().mutex);
      entry.calls += recipe->calls;
      entry.lacks = std::max(entry.lacks, recipe->lacks);
    }
  }
  const auto values = std::views::values(by_name);
  return {values.begin(), values.end()};
}

void run_from_parts_or(const c10::OperatorHandle& op, c10::Device device, torch::jit::Stack& stack,
                       c10::function_ref<void()> stage) {
  const c10::FunctionSchema& schema = op.schema();
  const auto first = stack.end() - std::ssize(schema.arguments());
  if (attempt_now != nullptr && attempt_now->probing && attempt_now->recipe.forms.out == op) {
    stack.erase(first, first + std::ssize(inputs_of(schema)));  // which leaves the outs as results
    return;
  }
  const Values arguments(first, stack.end());
  const Recipe* recipe = recipe_for(op);
  if (recipe == nullptr || !is_ordinary(op, *recipe, device, arguments)) {
    stage();
    return;
  }
  Recipes& all = recipes();
  const size_t signature = signature_of(std::hash<std::string>()(name_of(op)), arguments);
  std::unique_lock lock(all.mutex);
  const bool lacks_part = all.lacking.contains(signature);
  lock.unlock();

  const c10::DeviceGuard guard(device);
  Attempt attempt{.recipe = *recipe, .outer = attempt_now};
  const bool ran = !lacks_part && try_parts(attempt, op, stack);
  if (!ran) {
    stage();
  }
  // This is not reached for an invalid call, such as one with a bad index, which a part declines.
  lock.lock();
  recipe->calls += ran ? 1 : 0;
  if (!attempt.lacks.empty()) {
    recipe->lacks = attempt.lacks;
    if (all.lacking.size() == Recipes::kMaxLacking) {
      all.lacking.clear();
    }
    all.lacking.insert(signature);
  }
}

void abandon_parts(const std::string& operator_name) {
  if (attempt_now != nullptr && !attempt_now->committed) {
    attempt_now->lacks = operator_name;
    throw c10::Error("a part of the operator would be staged");
  }
}

void commit_parts() {
  attempt_now->committed = true;
}

void note_failed_part() {
  for (Attempt* each = attempt_now; each != nullptr; each = each->outer) {
    each->failure = std::current_exception();
  }
}

}  // namespace pinion
