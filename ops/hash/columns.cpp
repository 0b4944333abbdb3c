#include "ops/hash/columns.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

#include "ops/aten/rows.h"
#include "ops/hash/build.h"
#include "ops/hash/contents.h"

namespace pinion::hash {
namespace {

bool is_inexact(at::ScalarType dtype) {
  return c10::isFloatingType(dtype) || c10::isComplexType(dtype);
}

Converted rescale(const at::Tensor& ticks, Attoseconds unit, Attoseconds new_unit) {
  const Attoseconds ratio = std::max(unit, new_unit) / std::min(unit, new_unit);
  if (ratio > INT64_MAX) {
    return {.values = ticks.mul(0), .exact = ticks.eq(0)};
  }
  const auto factor = static_cast<int64_t>(ratio);
  if (unit < new_unit) {
    return {.values = ticks.floor_divide(factor), .exact = ticks.remainder(factor).eq(0)};
  }
  const int64_t limit = INT64_MAX / factor;
  return {.values = ticks.mul(factor), .exact = both(ticks.ge(-limit), ticks.le(limit))};
}

Converted convert(const Run& run, const KeyType& type) {
  if (run.type.kind != type.kind) {
    return rescale(run.values, time_unit(run.type.kind), time_unit(type.kind));
  }
  if (run.origin == Origin::kPythonFloat && is_inexact(type.dtype)) {
    return {.values = run.values.to(type.dtype), .exact = {}};
  }
  return cast_exactly(run.values, type.dtype);
}

Query encode(const Column& column, const KeyType& type) {
  at::Tensor items;
  at::Tensor valid;
  for (const Run& run : column.runs) {
    const auto [values, exact] = convert(run, type);
    const at::Tensor mask = both(run.where, exact);
    const bool merge = valid.defined() && mask.defined();
    items = merge ? as_bits(values).where(mask, as_bits(items)).view(type.dtype) : values;
    valid = merge ? valid.logical_or(mask) : mask;
  }
  if (!items.defined()) {
    items = at::zeros(column.shape, type.dtype);
    valid = at::zeros(column.shape, at::kBool);
  }
  if (!is_text_kind(type.kind)) {
    return {.keys = items, .valid = valid};
  }
  return {.keys{items, column.text ? *column.text : at::zeros({0}, at::kByte)}, .valid = valid};
}

// The flat position of the first non-null element that could not be encoded exactly, or -1.
int64_t first_unfit(const Column& column, const Query& encoded) {
  if (!encoded.valid.defined()) {
    return -1;
  }
  return first_true((column.null.defined() ? encoded.valid.logical_or(column.null) : encoded.valid)
                        .logical_not());
}

void require_category(const Column& column, const KeyType& type, const char* action) {
  TORCH_CHECK_TYPE(column.category.empty() || column.category == type.category(), "cannot ", action,
                   " a table of ", describe_category(type.category()), " (", type.name(), ") with ",
                   describe_category(column.category),
                   column.runs.empty() ? "" : " (" + column.runs[0].type.name() + ")");
}

// The types that might hold all of these runs, the best first.
std::vector<KeyType> candidates_for(const std::vector<Run>& runs) {
  std::vector<KeyType> own;
  for (const Run& run : runs) {
    // Integers alone never become floats.
    if (run.origin != Origin::kHugeInteger && std::ranges::count(own, run.type) == 0) {
      own.push_back(run.type);
    }
  }
  if (!own.empty() && own[0].kind != kNumberKind) {
    std::ranges::sort(own, {}, [](const KeyType& type) { return time_unit(type.kind); });
    return own;
  }
  std::vector<KeyType> types = own.size() == 1 ? own : std::vector<KeyType>();
  const auto add = [&](at::ScalarType dtype, bool wanted) {
    if (const KeyType type{.dtype = dtype}; wanted && std::ranges::count(types, type) == 0) {
      types.push_back(type);
    }
  };
  add(at::kComplexFloat, std::ranges::any_of(own, c10::isComplexType, &KeyType::dtype));
  add(at::kDouble, std::ranges::any_of(own, is_inexact, &KeyType::dtype));
  add(at::kLong, true);
  add(at::kUInt64, true);
  return types;
}

// The type that holds both `column` and the keys already `present`, which may be none.
KeyType choose_type(const Column& column, const Column& present = {.shape = {0}}) {
  std::vector<Run> runs = present.runs;
  runs.insert(runs.end(), column.runs.begin(), column.runs.end());
  if (runs.empty()) {
    return {.kind = is_text_kind(column.category) ? column.category : kNumberKind};
  }
  std::string tried;
  std::string example;
  for (const KeyType& type : candidates_for(runs)) {
    const int64_t unfit = first_unfit(column, encode(column, type));
    if (unfit < 0 && first_unfit(present, encode(present, type)) < 0) {
      return type;
    }
    const std::string name = type.name().substr(type.kind == kNumberKind ? 6 : 0);  // no "torch."
    tried += (tried.empty() ? "" : " or all fit ") + name;
    if (unfit >= 0 && example.empty()) {
      example = c10::str(": the key ", column.describe(unfit), " at position ", unfit,
                         " does not fit ", name);
    }
  }
  TORCH_CHECK_VALUE(false, "keys must all fit ", tried, ", and these do not", example);
}

// An empty table without a chosen type is int64 only as a placeholder, until its first key.
bool takes_any_type(const TypedTable& typed) {
  return !typed.fixed && typed.type() == KeyType{} && typed.table.header().rows == 0;
}

}  // namespace

Column column_of(const Keys& keys, const std::string& kind) {
  const KeyType type{kind, keys.items.scalar_type()};
  return {.category = type.category(),
          .shape = keys.items.sizes().vec(),
          .runs = {{keys.items, {}, type, Origin::kTyped}},
          .text = keys.text,
          .describe = [keys](int64_t position) { return keys.describe(position); }};
}

Query encode_query(const Column& column, const TypedTable& table) {
  const KeyType type = table.type();
  return encode_query_as(column, type, column.category != type.category() && takes_any_type(table));
}

Query encode_query_as(const Column& column, const KeyType& type, bool is_open) {
  const bool is_one_run = column.category == kNumberKind && column.runs.size() == 1;
  // pandas stores a column of strings or times as float NaN if all of them are missing.
  if (column.category != type.category() &&
      (is_open || (is_one_run && column.runs[0].values.isnan().all().item<bool>()))) {
    return encode({.shape = column.shape}, type);
  }
  require_category(column, type, "query");
  if (is_one_run && column.runs[0].origin != Origin::kPythonFloat) {
    // The kernels compare numbers by value.
    return {.keys = column.runs[0].values, .valid = column.runs[0].where};
  }
  return encode(column, type);
}

std::pair<Keys, KeyType> encode_keys(const Column& column, const std::optional<KeyType>& given) {
  const KeyType type = given ? *given : choose_type(column);
  require_category(column, type, "fill");
  const Query encoded = encode(column, type);
  const int64_t unfit = first_unfit(column, encoded);
  TORCH_CHECK_VALUE(unfit < 0, "the key ", column.describe(unfit), " does not fit ", type.name(),
                    " (position ", unfit, ")", given ? "; choose a wider dtype" : "");
  return {encoded.keys, type};
}

std::pair<Keys, KeyType> encode_beside(const Column& column, const KeyType& type, bool is_open,
                                       const std::function<Column()>& present) {
  if (const KeyType first = is_open ? choose_type(column) : KeyType();
      first.kind != kNumberKind || is_inexact(first.dtype)) {
    return encode_keys(column, first);
  }
  require_category(column, type, "fill");
  if (const Query encoded = encode(column, type); first_unfit(column, encoded) < 0) {
    return {encoded.keys, type};
  }
  return encode_keys(column, choose_type(column, present()));
}

Keys widen_for(const Column& column, TypedTable& typed) {
  const KeyType type = typed.type();
  if (typed.fixed) {
    return encode_keys(column, type).first;
  }
  const auto is_own = [&](const Run& run) { return run.type == type; };
  const bool is_open = !std::ranges::all_of(column.runs, is_own) && takes_any_type(typed);
  at::Tensor rows;
  Column present{.shape = {0}};
  const auto [keys, wider] = encode_beside(column, type, is_open, [&] {
    rows = live_rows(typed.table);
    return present = column_of(keys_at(typed.table, rows).to(at::kCPU), type.kind);
  });
  if (wider != type) {
    const Keys kept = encode(present, wider).keys;
    typed = {.table = rows.defined() ? rekeyed(typed.table, kept, rows)
                                     : build_like(typed.table, kept, typed.table.capacity()),
             .kind = wider.kind};
  }
  return keys;
}

}  // namespace pinion::hash
