#include "ops/graph/timestamp_encoding.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "ops/graph/node_ids.h"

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

// A number, as the sum of a rounded value and its error.
struct Exact {
  long double rounded;
  long double error;
};

Exact difference(long double a, long double b) {
  const long double rounded = a - b;
  const long double part = rounded - a;
  return {rounded, std::isfinite(rounded) ? (a - (rounded - part)) - (b + part) : 0};
}

int64_t tick_of(double time) {
  const auto bits = std::bit_cast<int64_t>(time + 0.0);
  return bits >= 0 ? bits : static_cast<int64_t>(static_cast<uint64_t>(bits) ^ uint64_t{INT64_MAX});
}

int64_t number_limit(Exact time, bool strict, at::ScalarType dtype) {
  long double below = 0;
  int64_t tick = 0;
  if (dtype == at::kDouble) {
    const auto nearest = static_cast<double>(time.rounded);
    const double rounded = nearest > time.rounded ? std::nextafter(nearest, -HUGE_VAL) : nearest;
    below = rounded;
    tick = tick_of(rounded);
  } else {
    tick = saturated(std::floor(time.rounded));
    below = static_cast<long double>(tick);
  }
  const bool is_too_late = below == time.rounded && (strict ? time.error <= 0 : time.error < 0);
  return tick - (is_too_late && tick > INT64_MIN ? 1 : 0);
}

// The ratio of two units is cut to int64, which only times far beyond any clock's range notice.
hash::Attoseconds in_finer_unit(int64_t ticks, hash::Attoseconds unit, hash::Attoseconds finer) {
  return hash::Attoseconds{ticks} * saturated(unit / finer);
}

std::vector<long double> numbers_of(const Times& times) {
  const auto all = [&]<class T>(const T* first) {
    return std::vector<long double>(first, first + times.values.numel());
  };
  return times.type.dtype == at::kDouble ? all(times.values.const_data_ptr<double>())
                                         : all(times.values.const_data_ptr<int64_t>());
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

at::Tensor TimestampEncoding::limits_for(const hash::Column& times, bool strict,
                                         const std::optional<hash::Column>& window) const {
  const bool has_units = hash::is_time_kind(type.kind);
  const auto width = window ? std::optional(read_times(*window, "time_window")) : std::nullopt;
  TORCH_CHECK_TYPE(!width || hash::is_time_kind(width->type.kind) == has_units,
                   "time_window must be a ", has_units ? "duration" : "number",
                   ", as the graph's times are ", hash::describe_category(type.category()));
  at::Tensor limits = at::empty({times.shape[0]}, at::kLong);
  if (times.shape[0] == 0) {
    return limits;
  }
  const Times given = read_times(times, "time");
  check_category(given.type, type, "time");
  if (given.type == type && !strict && !width) {
    return ticks_of(given.values);
  }
  auto* limit = limits.mutable_data_ptr<int64_t>();
  if (!has_units) {
    const long double less = width ? numbers_of(*width)[0] : 0;
    std::ranges::transform(numbers_of(given), limit, [&](long double time) {
      return std::isinf(less) ? INT64_MIN
                              : number_limit(difference(time, less), strict, type.dtype);
    });
    return limits;
  }
  const auto unit = hash::time_unit(given.type.kind);
  const auto own_unit = hash::time_unit(type.kind);
  const auto width_unit = width ? hash::time_unit(width->type.kind) : unit;
  const auto finest = std::min({unit, own_unit, width_unit});
  const auto ratio = own_unit / finest;
  const auto less = in_finer_unit(width ? width->values.item<int64_t>() : 0, width_unit, finest);
  std::ranges::transform(
      std::span(given.values.const_data_ptr<int64_t>(), limits.numel()), limit, [&](int64_t time) {
        const auto last = in_finer_unit(time, unit, finest) - less - (strict ? 1 : 0);
        return saturated((last / ratio) - (last % ratio < 0 ? 1 : 0));
      });
  return limits;
}

void check_window(const hash::Column& window) {
  TORCH_CHECK_VALUE(window.shape.size() == 1 && window.shape[0] == 1,
                    "time_window must be one number or duration");
  check_column(window, "time_window");
  const Times width = read_times(window, "time_window");
  TORCH_CHECK_TYPE(!width.type.kind.starts_with("datetime"),
                   "time_window must be a number or a duration, not a timestamp");
  TORCH_CHECK_VALUE(numbers_of(width)[0] >= 0, "time_window must not be negative");
}

}  // namespace pinion::graph
