#include "ops/shards/requests.h"

#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <cstring>
#include <numeric>

#include "ops/embedding/vectors.h"
#include "ops/memory/recycled.h"

namespace pinion::shards {
namespace {

using embedding::empty_vector;
using embedding::span_of;

// A part, and where its arrays are. They are not aligned.
struct Arrived {
  const Input* input;
  Part part;
  const std::byte* keys;
  const std::byte* text;
  const std::byte* numbers;  // null if it has none
  const std::byte* weights;

  [[nodiscard]] int64_t number(int64_t index) const {
    uint32_t value = 0;
    std::memcpy(&value, numbers + (index * sizeof(value)), sizeof(value));
    return value;
  }
};

at::ScalarType weight_dtype(const Inputs& inputs, const Input& input) {
  return embedding::real_dtype(inputs.tables.at(input.table).weight.scalar_type());
}

Arrived read_part(const Inputs& inputs, const Input& input, std::span<const std::byte>& rest) {
  const auto take = [&](size_t bytes) {
    TORCH_CHECK(bytes <= rest.size(), "a message from another rank is cut short");
    return std::exchange(rest, rest.subspan(bytes)).data();
  };
  Part part{};
  std::memcpy(&part, take(sizeof(part)), sizeof(part));
  const bool has_numbers = part.has_bags || input.counts_occurrences;
  return {.input = &input,
          .part = part,
          .keys = take(part.keys * c10::elementSize(part.dtype)),
          .text = take(part.text_bytes),
          .numbers = has_numbers ? take(part.results * sizeof(uint32_t)) : nullptr,
          .weights = part.has_weights
                         ? take(part.keys * c10::elementSize(weight_dtype(inputs, input)))
                         : nullptr};
}

void copy_into(const at::Tensor& vector, int64_t first, const std::byte* from, int64_t count) {
  if (count > 0) {
    const size_t each = vector.itemsize();
    std::memcpy(static_cast<std::byte*>(vector.mutable_data_ptr()) + (first * each), from,
                count * each);
  }
}

int64_t total(std::span<const Arrived> parts, int64_t Part::* field) {
  return std::accumulate(parts.begin(), parts.end(), int64_t{0},
                         [&](int64_t sum, const Arrived& each) { return sum + each.part.*field; });
}

// Has a run for each type, as ranks may give numbers in different dtypes and times in other units.
hash::Column ids_of(std::span<const Arrived> parts) {
  const int64_t count = total(parts, &Part::keys);
  hash::Column ids{.shape = {count}};
  const auto run_of = [&](const Part& part) {
    return std::ranges::find_if(ids.runs, [&](const hash::Run& run) {
      return run.type.kind == part.kind.data() && run.type.dtype == part.dtype &&
             run.origin == part.origin;
    });
  };
  for (const Arrived& each : parts) {
    if (const Part& part = each.part; part.kind[0] != 0 && run_of(part) == ids.runs.end()) {
      const hash::KeyType type{part.kind.data(), part.dtype};
      TORCH_CHECK_TYPE(ids.category.empty() || ids.category == type.category(),
                       "a table's ids must be of one kind on all ranks, not ",
                       hash::describe_category(ids.category), " and ",
                       hash::describe_category(type.category()));
      ids.category = type.category();
      ids.runs.push_back({at::detail::empty_cpu({count}, part.dtype), {}, type, part.origin});
    }
  }
  if (hash::is_text_kind(ids.category)) {
    ids.text = at::detail::empty_cpu({total(parts, &Part::text_bytes)}, at::kByte);
  }
  for (hash::Run& run : ids.runs) {
    if (ids.runs.size() > 1) {
      run.values.zero_();
      run.where = at::zeros({count}, at::kBool);
    }
  }
  for (int64_t first = 0, text_start = 0;
       const auto& [input, part, keys, text, numbers, weights] : parts) {
    if (part.keys == 0) {
      continue;
    }
    const hash::Run& run = *run_of(part);
    copy_into(run.values, first, keys, part.keys);
    if (run.where.defined()) {
      std::fill_n(run.where.mutable_data_ptr<bool>() + first, part.keys, true);
    }
    if (ids.text) {
      copy_into(*ids.text, text_start, text, part.text_bytes);
      for (int64_t& end : span_of(run.values).subspan(first, part.keys)) {
        end += text_start;
      }
    }
    first += part.keys;
    text_start += part.text_bytes;
  }
  ids.describe = [runs = ids.runs, text = ids.text](int64_t position) {
    const auto run = std::ranges::find_if(runs, [&](const hash::Run& each) {
      return !each.where.defined() || each.where.const_data_ptr<bool>()[position];
    });
    return Keys(run->values, text).describe(position);
  };
  return ids;
}

std::optional<embedding::BagInput> bags_of(const Inputs& inputs, std::span<const Arrived> parts) {
  if (std::ranges::none_of(parts, &Part::has_bags, &Arrived::part)) {
    return std::nullopt;
  }
  const Input& first_input = *parts[0].input;
  const at::Tensor offsets = empty_vector(total(parts, &Part::results) + 1);
  at::Tensor weights;
  if (std::ranges::any_of(parts, &Part::has_weights, &Arrived::part)) {
    weights = at::ones({total(parts, &Part::keys)}, weight_dtype(inputs, first_input));
  }
  int64_t* end = span_of(offsets).data();
  *end = 0;
  for (const Arrived& each : parts) {
    each.part.has_weights ? copy_into(weights, *end, each.weights, each.part.keys) : void();
    for (int64_t bag = 0; bag < each.part.results; ++bag, ++end) {
      end[1] = *end + (each.part.has_bags ? each.number(bag) : 1);
    }
  }
  return {{offsets, true, weights.defined() ? std::optional(weights) : std::nullopt,
           first_input.reports_found}};
}

embedding::Occurrences occurrences_of(std::span<const Arrived> parts, size_t ranks) {
  embedding::Occurrences occurrences;
  if (!parts[0].input->counts_occurrences) {
    return occurrences;
  }
  for (size_t i = 0; i < parts.size(); ++i) {
    for (int64_t key = 0; key < parts[i].part.keys; ++key) {
      occurrences.counts.push_back(parts[i].part.has_bags ? 1 : parts[i].number(key));
    }
    if ((i + 1) % ranks == 0) {
      occurrences.feature_ends.push_back(std::ssize(occurrences.counts));
    }
  }
  return occurrences;
}

}  // namespace

Requests::Requests(const Inputs& inputs, const at::Tensor& messages,
                   const std::vector<int64_t>& sizes)
    : features(inputs.each.size()) {
  const size_t ranks = sizes.size();
  std::iota(features.begin(), features.end(), 0);
  std::ranges::sort(features, {}, [&](size_t i) { return std::pair(inputs.each[i].table, i); });
  std::vector<size_t> places(features.size());
  for (size_t place = 0; const size_t feature : features) {
    places[feature] = place++;
  }
  parts.resize(features.size() * ranks);
  std::vector<Arrived> arrived(parts.size());  // in the tables' order
  std::span all(static_cast<const std::byte*>(messages.const_data_ptr()), messages.nbytes());
  for (size_t rank = 0; rank < ranks; all = all.subspan(sizes[rank++])) {
    std::span rest = all.first(sizes[rank]).subspan(kStatusBytes);
    for (size_t i = 0; i < features.size(); ++i) {
      arrived[(places[i] * ranks) + rank] = read_part(inputs, inputs.each[i], rest);
      parts[(i * ranks) + rank] = arrived[(places[i] * ranks) + rank].part;
    }
  }
  tables.reserve(inputs.tables.size());
  for (auto first = arrived.begin(); first != arrived.end();) {
    const auto end = std::find_if(first, arrived.end(), [&](const Arrived& each) {
      return each.input->table != tables.size();
    });
    const std::span own(std::exchange(first, end), end);
    tables.push_back({ids_of(own), bags_of(inputs, own), occurrences_of(own, ranks)});
  }
}

}  // namespace pinion::shards
