#include "ops/aten/forms.h"

#include <algorithm>
#include <map>

#include "ops/aten/schemas.h"

namespace pinion {

// The dispatcher does not mark structured operators.
bool Forms::structured() const {
  return plain && out && plain->schema().name() != "aten::narrow_copy" &&
         plain->hasKernelForDispatchKey(kStructuredComposite) &&
         (has_cpu_kernel(*out) || !explicit_composite(*out));
}

Forms forms_of(const c10::OperatorHandle& op) {
  static const auto& by_base_name = *[] {
    auto* all = new std::multimap<std::string_view, c10::OperatorHandle>;
    for (const c10::OperatorHandle& each : aten_operators()) {
      all->emplace(base_name(each.schema()), each);
    }
    return all;
  }();
  Forms forms;
  for (auto [each, end] = by_base_name.equal_range(base_name(op.schema())); each != end; ++each) {
    const c10::OperatorHandle& form = each->second;
    // Without a kernel for the CPU, an implicit composite has no derivative of its own.
    const bool replaceable =
        has_cpu_kernel(form) ||
        !form.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
    if (replaceable && have_same_inputs(form.schema(), op.schema())) {
      const bool in_place = form.schema().name() != each->first;
      (has_outs(form.schema()) ? forms.out : (in_place ? forms.in_place : forms.plain)) = form;
    }
  }
  return forms;
}

std::optional<c10::OperatorHandle> find_operator(const std::string& name) {
  const size_t dot = std::min(name.find('.'), name.size());
  return c10::Dispatcher::singleton().findSchema(
      {name.substr(0, dot), name.substr(std::min(dot + 1, name.size()))});
}

std::string name_of(const std::optional<c10::OperatorHandle>& op) {
  return op ? c10::toString(op->operator_name()) : "";
}

}  // namespace pinion
