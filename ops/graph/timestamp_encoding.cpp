#include "ops/graph/timestamp_encoding.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

namespace pinion::graph {
namespace {

static_assert(std::numeric_limits<long double>::digits >= 64, "it must hold every int64");

struct Times {
  at::Tensor values;
  hash::KeyType type;
};

Times read_times(const hash::Column& column, const std::string& name) {
  TORCH_CHECK_TYPE(!hash::is_text_kind(column.category), name, " must hold numbers or times, not ",
                   hash::describe_category(column.category));
  auto [keys, type] = hash::encode_keys(column, std::nullopt);
  TORCH_CHECK_TYPE(!keys.items.is_complex(), name, " must be real, not ", type.name());
  type.dtype = keys.items.is_floating_point() ? at::kDouble : at::kLong;
  return {.values = hash::cast_keys(keys.items, type.dtype).contiguous(), .type = type};
}

void check_category(const hash::KeyType& given, const hash::KeyType& own, const std::string& name) {
  TORCH_CHECK_TYPE(given.category() == own.category(), name, " must hold ",
                   hash::describe_category(own.category()), ", as the graph's times do, not ",
                   hash::describe_category(given.category()));
}

// Negative floats sort in reverse as integers, so flip their low 63 bits. This is its own inverse.
at::Tensor reverse_negatives(const at::Tensor& bits) {
  return bits.where(bits.ge(0), bits.bitwise_xor(INT64_MAX));
}

at::Tensor ticks_of(const at::Tensor& values) {
  // Adding zero turns -0 into 0.
  return values.is_floating_point() ? reverse_negatives(values.add(0.0).view(at::kLong))
                                    : values.contiguous();
}

// Returns an undefined tensor unless `type` represents every time exactly.
at::Tensor ticks_in(const hash::KeyType& type, const Times& times) {
  try {
    return ticks_of(
        hash::encode_keys(hash::column_of(times.values, times.type.kind), type).first.items);
  } catch (const c10::ValueError&) {
    return {};
  }
}

// No edge has the tick INT64_MIN, so a time limit that is clamped to it matches no edge.
template <class Wide>
int64_t saturated(Wide number) {
  return static_cast<int64_t>(std::clamp<Wide>(number, INT64_MIN, INT64_MAX));
}

int64_t rescaled_down(int64_t ticks, hash::Attoseconds unit, hash::Attoseconds new_unit) {
  if (unit >= new_unit) {
    return saturated(hash::Attoseconds{ticks} * saturated(unit / new_unit));
  }
  const hash::Attoseconds ratio = new_unit / unit;
  return static_cast<int64_t>((ticks / ratio) - (ticks % ratio < 0 ? 1 : 0));
}

}  // namespace

at::Tensor TimestampEncoding::times_of(const at::Tensor& ticks) const {
  return type.dtype == at::kDouble ? reverse_negatives(ticks).view(at::kDouble) : ticks;
}

at::Tensor TimestampEncoding::ticks_for(const hash::Column& times, Adjacency& edges,
                                        const std::string& name) {
  if (times.shape[0] == 0) {
    return at::empty({0}, at::kLong);
  }
  const Times given = read_times(times, name);
  TORCH_CHECK_VALUE(given.type.dtype != at::kLong || given.values.min().item<int64_t>() > INT64_MIN,
                    name, " must not be ", INT64_MIN, ", which stands for a missing time");
  if (edges.edges > 0) {
    check_category(given.type, type, name);
    if (at::Tensor ticks = ticks_in(type, given); ticks.defined()) {
      return ticks;
    }
    std::vector<int64_t> old;
    for (const EdgeList& list : edges.lists) {
      old.insert(old.end(), edges.times.begin() + list.start,
                 edges.times.begin() + list.start + list.count);
    }
    const at::Tensor finer =
        ticks_in(given.type, {.values = times_of(at::tensor(old)), .type = type});
    TORCH_CHECK_VALUE(finer.defined(), name, " has the type ", given.type.name(),
                      " and the graph's times have ", type.name(),
                      ", and neither holds them all exactly; round one to the other");
    edges.times.resize(edges.times.size());  // copies them if other processes share them
    const int64_t* next = finer.const_data_ptr<int64_t>();
    for (const EdgeList& list : edges.lists) {
      std::copy_n(next, list.count, edges.times.begin() + list.start);
      next += list.count;
    }
  }
  type = given.type;
  return ticks_of(given.values);
}

at::Tensor TimestampEncoding::limits_for(const hash::Column& times) const {
  if (times.shape[0] == 0) {
    return at::empty({0}, at::kLong);
  }
  const Times given = read_times(times, "time");
  check_category(given.type, type, "time");
  if (given.type == type) {
    return ticks_of(given.values);
  }
  const at::Tensor limits = at::empty(given.values.sizes(), type.dtype);
  const auto convert = [&]<class From, class To>(To (*each)(From)) {
    std::transform(given.values.const_data_ptr<From>(),
                   given.values.const_data_ptr<From>() + limits.numel(),
                   limits.mutable_data_ptr<To>(), each);
  };
  if (type.dtype == at::kDouble) {
    convert(+[](int64_t time) {
      const auto nearest = static_cast<double>(time);
      return nearest > static_cast<long double>(time) ? std::nextafter(nearest, 0 - HUGE_VAL)
                                                      : nearest;
    });
  } else if (given.type.dtype == at::kDouble) {
    convert(+[](double time) { return saturated<long double>(std::floor(time)); });
  } else {
    const auto unit = hash::time_unit(given.type.kind);
    const auto own_unit = hash::time_unit(type.kind);
    std::ranges::transform(std::span(given.values.const_data_ptr<int64_t>(), limits.numel()),
                           limits.mutable_data_ptr<int64_t>(),
                           [&](int64_t time) { return rescaled_down(time, unit, own_unit); });
  }
  return ticks_of(limits);
}

}  // namespace pinion::graph
