// Converts between the core's structs and the named tuples of torch_pinion. Those
// have the same fields in the same order. Results arrive in Python as plain tuples.
#pragma once

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "backend/graph/sample.h"
#include "ops/embedding/core.h"
#include "ops/embedding/step.h"
#include "ops/hash/columns.h"
#include "ops/hash/table_file.h"

namespace pinion::python {

using MaybeTensor = std::optional<at::Tensor>;

// For each struct: the tuple of its fields, and the conversions that Python needs.
template <class T>
struct Fields;

template <>
struct Fields<Keys> {
  using Tuple = std::tuple<at::Tensor, MaybeTensor, MaybeTensor>;
  static Keys read(const Tuple& fields) { return {std::get<0>(fields), std::get<1>(fields)}; }
  static Tuple write(const Keys& keys) { return {keys.items, keys.text, std::nullopt}; }
};

template <>
struct Fields<hash::Query> {
  using Tuple = Fields<Keys>::Tuple;
  static hash::Query read(const Tuple& fields) {
    return {Fields<Keys>::read(fields), std::get<2>(fields).value_or(at::Tensor())};
  }
  static Tuple write(const hash::Query& query) {
    return {query.keys.items, query.keys.text, query.valid};
  }
};

template <>
struct Fields<hash::KeyType> {
  using Tuple = std::tuple<std::string, at::ScalarType>;
  static hash::KeyType read(const Tuple& fields) {
    return std::make_from_tuple<hash::KeyType>(fields);
  }
  static Tuple write(const hash::KeyType& type) { return {type.kind, type.dtype}; }
};

template <>
struct Fields<hash::TypedTable> {
  using Tuple = std::tuple<at::Tensor, at::Tensor, MaybeTensor, std::string, bool>;
  static hash::TypedTable read(const Tuple& fields) {
    const auto& [lines, keys, text, kind, fixed] = fields;
    return {{lines, {keys, text}}, kind, fixed};
  }
  static Tuple write(const hash::TypedTable& typed) {
    const Keys& keys = typed.table.keys();
    return {typed.table.lines(), keys.items, keys.text, typed.kind, typed.fixed};
  }
};

template <>
struct Fields<hash::Values> {
  using Tuple = std::tuple<MaybeTensor, at::ScalarType, int64_t, std::vector<int64_t>>;
  static hash::Values read(const Tuple& fields) {
    const auto& [stored, dtype, bits, row_shape] = fields;
    return {stored.value_or(at::Tensor()), dtype, bits, row_shape};
  }
  static Tuple write(const hash::Values& values) {
    return {values.stored, values.dtype, values.bits, values.row_shape};
  }
};

template <>
struct Fields<hash::TableFile> {
  using Table = Fields<hash::TypedTable>;
  using Values = Fields<hash::Values>;
  using Tuple = std::tuple<Table::Tuple, int64_t, std::optional<Values::Tuple>>;
  static hash::TableFile read(const Tuple& fields) {
    const auto& [table, reserved, values] = fields;
    return {Table::read(table), reserved,
            values ? std::optional(Values::read(*values)) : std::nullopt};
  }
  static Tuple write(const hash::TableFile& file) {
    return {Table::write(file.typed), file.reserved,
            file.values ? std::optional(Values::write(*file.values)) : std::nullopt};
  }
};

template <>
struct Fields<hash::Column> {
  using Run = std::tuple<at::Tensor, MaybeTensor, std::string, uint8_t>;
  using Tuple = std::tuple<std::optional<std::string>, std::vector<int64_t>, std::vector<Run>,
                           MaybeTensor, MaybeTensor, py::handle>;
  static hash::Column read(const Tuple& fields) {
    const auto& [category, shape, runs, null, text, objects] = fields;
    hash::Column column{.category = category.value_or(""),
                        .shape = shape,
                        .null = null.value_or(at::Tensor()),
                        .text = text};
    for (const auto& [values, where, unit, origin] : runs) {
      const std::string kind = column.category + (unit.empty() ? "" : "[" + unit + "]");
      column.runs.push_back({values,
                             where.value_or(at::Tensor()),
                             {kind, values.scalar_type()},
                             static_cast<hash::Origin>(origin)});
    }
    return column;
  }
};

// For a struct that Python only passes in, and whose fields convert as they are.
template <class T, class... Types>
struct PlainFields {
  using Tuple = std::tuple<Types...>;
  static T read(const Tuple& fields) {
    return std::apply([](const auto&... each) { return T{each...}; }, fields);
  }
};

template <>
struct Fields<graph::Rules> : PlainFields<graph::Rules, bool, bool, bool, bool> {};

template <>
struct Fields<embedding::Settings>
    : PlainFields<embedding::Settings, int64_t, std::optional<int64_t>, double, int64_t,
                  std::optional<int64_t>> {};

template <>
struct Fields<embedding::Mode> : PlainFields<embedding::Mode, bool, bool, bool> {};

template <>
struct Fields<embedding::BagInput>
    : PlainFields<embedding::BagInput, MaybeTensor, bool, MaybeTensor, bool> {};

template <>
struct Fields<embedding::Follower>
    : PlainFields<embedding::Follower, at::Tensor, double, MaybeTensor> {};

template <>
struct Fields<embedding::Hooks> : PlainFields<embedding::Hooks, decltype(embedding::Hooks::prepare),
                                              decltype(embedding::Hooks::reloaded)> {};

template <>
struct Fields<embedding::Request>
    : PlainFields<embedding::Request, MaybeTensor, decltype(embedding::Request::agree)> {};

template <>
struct Fields<embedding::StepOptions>
    : PlainFields<embedding::StepOptions, int32_t, double, double, double, double, double, double> {
};

template <>
struct Fields<embedding::StepJob>
    : PlainFields<embedding::StepJob, at::Tensor, at::Tensor, std::vector<at::Tensor>, at::Tensor,
                  Fields<embedding::StepOptions>::Tuple> {
  static embedding::StepJob read(const Tuple& fields) {
    const auto& [weight, gradient, state, step, options] = fields;
    return {weight, gradient, state, step, Fields<embedding::StepOptions>::read(options)};
  }
};

}  // namespace pinion::python

namespace pybind11::detail {

template <class T>
class type_caster<T, std::void_t<typename pinion::python::Fields<T>::Tuple>> {
  using Fields = pinion::python::Fields<T>;

 public:
  static constexpr auto name = const_name("tuple");
  template <class>
  using cast_op_type = T&&;

  bool load(handle source, bool convert) {
    make_caster<typename Fields::Tuple> fields;
    if (!fields.load(source, convert)) {
      return false;
    }
    value_ = Fields::read(cast_op<typename Fields::Tuple>(std::move(fields)));
    if constexpr (std::is_same_v<T, pinion::hash::Column>) {
      value_->describe = [source](int64_t position) {  // an argument outlives the call
        const gil_scoped_acquire gil;
        return source.attr("describe")(position).template cast<std::string>();
      };
    }
    return true;
  }

  // NOLINTNEXTLINE(misc-explicit-constructor, bugprone-unchecked-optional-access)
  operator T&&() { return std::move(*value_); }

  static handle cast(const T& value, return_value_policy /*policy*/, handle /*parent*/) {
    return pybind11::cast(Fields::write(value)).release();
  }

 private:
  std::optional<T> value_;
};

}  // namespace pybind11::detail
