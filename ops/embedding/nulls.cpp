#include "ops/embedding/nulls.h"

#include <ATen/ops/empty.h>

#include "ops/aten/rows.h"
#include "ops/hash/texts.h"

namespace pinion::embedding {
namespace {

// Undefined if no element of the run's type can equal the id.
at::Tensor equal_to(const hash::Column& id, const hash::Run& run, const hash::Column& ids) {
  const auto [wanted, valid] = hash::encode_query_as(id, run.type, false);
  if (wanted.text) {
    const Keys strings =
        hash::checked_texts({run.values, ids.text.value_or(at::empty({0}, at::kByte))});
    const PinionHashText texts = hash::as_texts(strings);
    const hash::Text text = hash::text_at(hash::as_texts(wanted), 0);
    at::Tensor equal = at::empty(run.values.sizes(), at::kBool);
    bool* next = equal.mutable_data_ptr<bool>();
    for (int64_t i = 0; i < strings.count(); ++i) {
      next[i] = hash::text_at(texts, i) == text;
    }
    return equal;
  }
  const auto [value, exact] = hash::cast_exactly(wanted.items.view(-1), run.type.dtype);
  if (const at::Tensor fits = hash::both(valid, exact); fits.defined() && !fits.item<bool>()) {
    return {};
  }
  return c10::isIntegralType(run.type.dtype, true) ? as_bits(run.values).eq(as_bits(value).item())
                                                   : run.values.eq(value.item());
}

}  // namespace

at::Tensor nulls_of(const hash::Column& ids, const std::optional<hash::Column>& padding) {
  at::Tensor nulls = ids.null;
  for (const hash::Run& run : ids.runs) {
    const auto add = [&](const at::Tensor& mask) {
      if (mask.defined()) {
        const at::Tensor own = hash::both(mask, run.where);
        nulls = nulls.defined() ? nulls.logical_or(own) : own;
      }
    };
    const bool is_inexact = !c10::isIntegralType(run.values.scalar_type(), true);
    add(is_inexact ? run.values.isnan() : at::Tensor());
    if (padding && padding->category == ids.category) {
      add(equal_to(*padding, run, ids));
    } else if (padding) {  // pandas stores a column of any kind as NaN if all of it is missing
      TORCH_CHECK_TYPE(run.values.numel() == 0 || (is_inexact && nulls.all().item<bool>()),
                       "padding_idx is one of ", hash::describe_category(padding->category),
                       ", but the ids are ", hash::describe_category(ids.category));
    }
  }
  return nulls;
}

}  // namespace pinion::embedding
