#include "ops/shards/inputs.h"

#include <bit>

#include "ops/embedding/nulls.h"
#include "ops/memory/packed_copies.h"

namespace pinion::shards {
namespace {

using embedding::Feature;

void add_to(int64_t& checksum, std::initializer_list<int64_t> numbers) {
  for (const int64_t number : numbers) {
    checksum = static_cast<int64_t>(embedding::mix64(checksum) + number);
  }
}

at::Tensor flat(const at::Tensor& tensor) {
  return !tensor.defined() || tensor.dim() == 1 ? tensor : tensor.reshape(-1);
}

Input input_of(Feature& feature) {
  auto& [table, weight, ids, bags, mode, name] = feature;
  ids.null = embedding::nulls_of(ids, mode.padding);
  const bool is_one_run = ids.runs.size() == 1 && !ids.runs[0].where.defined() &&
                          ids.runs[0].origin != hash::Origin::kHugeInteger &&
                          ids.text.has_value() == hash::is_text_kind(ids.category);
  const auto [keys, type] = is_one_run
                                ? std::pair(Keys(ids.runs[0].values, ids.text), ids.runs[0].type)
                                : hash::encode_keys(ids, std::nullopt);
  return {.ids = {{flat(keys.items), keys.text},
                  ids.null.defined() ? flat(ids.null).logical_not() : at::Tensor()},
          .kind = type.kind,
          .origin = ids.runs.size() == 1 && ids.runs[0].origin == hash::Origin::kPythonFloat
                        ? hash::Origin::kPythonFloat
                        : hash::Origin::kTyped,
          .width = table->settings().width,
          .counts_occurrences = table->settings().min_count > 1 || table->settings().counts_uses()};
}

// Brings everything to the CPU with one wait.
void finish(Inputs& inputs) {
  std::vector<at::Tensor*> needed;
  for (Input& input : inputs.each) {
    needed.insert(needed.end(), {&input.ids.keys.items, &input.ids.valid});
    add_to(inputs.layout, {static_cast<int64_t>(input.table), input.width,
                           input.counts_occurrences ? 1 : 0, input.reports_found ? 1 : 0});
  }
  download_together(needed);
  for (Input& input : inputs.each) {
    input.ids.keys.items = input.ids.keys.items.resolve_conj().resolve_neg().contiguous();
  }
  add_to(inputs.layout, {static_cast<int64_t>(inputs.options.dtype().toScalarType())});
}

}  // namespace

Inputs Inputs::of_features(std::vector<Feature> features, bool is_collection, Asks asks) {
  Inputs inputs{
      .each = {}, .options = features.at(0).weight.options(), .shape = features[0].ids.shape};
  inputs.each.reserve(features.size());
  std::vector<at::Tensor*> needed;
  for (Feature& feature : features) {
    const bool is_mean = feature.bags && feature.bags->mean;
    is_collection ? feature.drop_single_bags() : void();
    feature.naming([&] {
      feature.check_beside(features[0]);
      const auto held = feature.table->read_guard();
      feature.table->check_ids(feature.ids, feature.weight);
      inputs.each.push_back(input_of(feature));
    });
    Input& input = inputs.each.back();
    input.asks = asks;
    input.reports_found = is_mean || asks == Asks::kPresence;
    if (feature.bags && feature.bags->offsets) {
      needed.push_back(&*feature.bags->offsets);
    }
  }
  download_together(needed);
  needed.clear();
  for (Input* input = inputs.each.data(); Feature& feature : features) {
    auto& [table, weight, ids, bags, mode, name] = feature;
    if (bags) {
      feature.naming([&] {
        input->bags = embedding::checked_bags(*feature.bags, feature.ids.shape, feature.weight);
      });
      input->bags.learns_weights() ? void() : needed.push_back(&input->bags.weights);
    }
    inputs.options = inputs.options.dtype(
        c10::promoteTypes(inputs.options.dtype().toScalarType(), weight.scalar_type()));
    add_to(inputs.modes, {mode.training ? 1 : 0, mode.growing ? 1 : 0,
                          embedding::needs_gradient(weight) ? 1 : 0});
    input->table = std::ranges::find(inputs.tables, table, &Feature::table) - inputs.tables.begin();
    if (input++->table == inputs.tables.size()) {
      const auto [uniform, scale, shift, low, high] = table->initializer();
      const auto bits = [](double number) { return std::bit_cast<int64_t>(number); };
      add_to(inputs.initializers,
             {uniform ? 1 : 0, bits(scale), bits(shift), bits(low), bits(high)});
      inputs.tables.push_back(
          {table, weight, {}, std::nullopt, {mode.training, mode.growing, mode.sparse}, name});
    }
  }
  download_together(needed);
  finish(inputs);
  return inputs;
}

Inputs Inputs::of_keys(const hash::Query& keys, const std::string& kind, Asks asks, int64_t width,
                       const at::Tensor& like) {
  Inputs inputs{
      .each = {{.ids = {{flat(keys.keys.items).detach(), keys.keys.text}, flat(keys.valid)},
                .kind = kind,
                .asks = asks,
                .width = width,
                .reports_found = asks != Asks::kEach}},
      .options = like.options(),
      .shape = keys.keys.items.sizes().vec()};
  finish(inputs);
  return inputs;
}

Inputs Inputs::snapshot() const {
  Inputs copy{.each = each, .options = options, .layout = layout};
  for (Input& input : copy.each) {  // the rest are copies already
    auto& [items, text] = input.ids.keys;
    items = items.clone();
    text = text ? std::optional(text->clone()) : std::nullopt;
  }
  return copy;
}

std::vector<at::Tensor> Inputs::learned_weights() const {
  std::vector<at::Tensor> weights;
  for (const Input& input : each) {
    input.bags.learns_weights() ? weights.push_back(input.bags.weights) : void();
  }
  return weights;
}

}  // namespace pinion::shards
