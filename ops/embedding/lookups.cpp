// All features are found at once, and the host then waits once for their rows. They are admitted in
// rounds, each with at most one feature of a table, and all are pooled at once. Only a feature that
// follows a change of its table is found again.
#include "ops/embedding/lookups.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <list>

#include "backend/torch/compat_autograd.h"
#include "backend/torch/sync_check.h"
#include "backend/torch/threads.h"
#include "ops/embedding/nulls.h"
#include "ops/embedding/vectors.h"
#include "ops/hash/launch.h"
#include "ops/memory/packed_copies.h"
#include "ops/memory/recycled.h"

namespace pinion::embedding {

class Lookups {
 public:
  struct Lookup {
    Feature feature;
    int64_t results = 0;
    bool learns = false;
    bool has_gradient = false;
    size_t round = 0;  // the number of earlier features of its table
    hash::KeyType type{};
    Moment moment{};         // whose rows it has
    at::Tensor host_rows{};  // undefined if the host has no use for them
    PoolJob job{};
  };

  Lookups(std::vector<Feature> features, const ShardCall* request) : request_(request) {
    lookups.reserve(features.size());
    for (Feature& feature : features) {
      lookups.push_back({std::move(feature)});
    }
    for_each(&Lookups::measure);
    const sync_check::Declared declared(sync_check::active() ? cause_of_wait() : "");
    lock();
    find();
    allocate();
    const PlainTensors plain;
    if (rounds_ > 1) {
      for_each(&Lookups::rehearse);
    }
    for (size_t round = 0; round < rounds_; ++round) {
      run(round);
    }
    pool(std::move(jobs_));
  }

  Found finish() {
    std::vector<Source> sources;
    sources.reserve(lookups.size());
    bool retyped = false;
    const bool is_part = lookups.size() > 1 || request_ != nullptr;
    for (int64_t column = 0; Lookup& lookup : lookups) {
      Table& table = *lookup.feature.table;
      retyped |= table.ids_.index().type() != lookup.type;
      if (lookup.has_gradient) {
        sources.push_back({.values = lookup.job.table,
                           .rows = lookup.host_rows.defined() ? lookup.host_rows : lookup.job.rows,
                           .bags = std::move(lookup.job.bags),
                           .sparse = lookup.feature.mode.sparse,
                           .table = table.weak_from_this(),
                           .moment = lookup.moment,
                           .may_defer = table.weight_.is(lookup.job.table),
                           .column = is_part ? std::optional(column) : std::nullopt,
                           .is_block = request_ != nullptr});
      }
      lookup.job.out.reset();
      column += columns_of(lookup);
    }
    return {with_gradient(std::move(result), std::move(sources)), retyped};
  }

  std::vector<Lookup> lookups;
  at::Tensor result;

 private:
  using Admits = Ids::Admission::Admits;

  template <class Action>
  void for_each(const Action& action) {
    for (Lookup& lookup : lookups) {
      lookup.feature.naming([&] { std::invoke(action, this, lookup); });
    }
  }

  [[nodiscard]] bool trains(const Lookup& lookup) const { return lookup.learns && !repeats_; }

  [[nodiscard]] int64_t columns_of(const Lookup& lookup) const {
    return lookup.feature.table->settings_.width * (request_ != nullptr ? lookup.results : 1);
  }

  void measure(Lookup& lookup) {
    const auto& [table, weight, ids, bags, mode, name] = lookup.feature;
    lookup.results = lookup.feature.results();
    request_ == nullptr ? lookup.feature.check_beside(lookups[0].feature) : void();
    lookup.learns = mode.training && weight.requires_grad();
    lookup.has_gradient = needs_gradient(weight);
    lookup.round = uses_[table]++;
    rounds_ = std::max(rounds_, lookup.round + 1);
  }

  // On a GPU. Elsewhere the host reads the rows of every call.
  [[nodiscard]] std::string_view cause_of_wait() const {
    for (const Lookup& lookup : lookups) {
      const auto& [table, weight, ids, bags, mode, name] = lookup.feature;
      if (is_pinion(weight) && (lookup.learns || request_ != nullptr)) {
        return "an embedding's call in training mode";
      }
      if (bags && bags->offsets && is_pinion(*bags->offsets)) {
        return "an embedding's check of offsets that are on the device";
      }
    }
    return {};
  }

  void lock() {
    if (std::ranges::none_of(lookups, [&](const Lookup& each) { return trains(each); })) {
      guards_.reserve(uses_.size());
      for (const auto& [table, uses] : uses_) {
        guards_.push_back(table->read_guard(!guards_.empty()));
      }
      return;
    }
    std::vector<Table*> tables(uses_.size());
    std::ranges::transform(uses_, tables.begin(), [](const auto& use) { return use.first; });
    locks_ = Table::lock_together(tables);
  }

  void find() {
    std::vector<const Index*> indices;
    std::vector<hash::Query> queries;
    queries.reserve(lookups.size());
    std::vector<at::Tensor*> needed;
    {
      const PlainTensors plain;
      for_each([&](Lookups*, Lookup& lookup) {
        auto& [table, weight, ids, bags, mode, name] = lookup.feature;
        table->check_ids(ids, weight);
        ids.null = nulls_of(ids, mode.padding);
        lookup.type = table->ids_.index().type();
        lookup.moment = table->ids_.history().now();
        indices.push_back(&table->ids_.index());
        queries.push_back(table->ids_.query_of(ids));
      });
      std::vector<at::Tensor> rows = Index::find_all(indices, std::move(queries));
      for (size_t i = 0; i < rows.size(); ++i) {
        Lookup& lookup = lookups[i];
        lookup.job.rows = std::move(rows[i]);
        // A GPU counts an eval call's misses itself, and need not be waited for.
        if (lookup.learns || request_ != nullptr ||
            hash::working_device(lookup.job.rows.device()).is_cpu()) {
          needed.push_back(&(lookup.host_rows = lookup.job.rows));
        }
        std::optional<BagInput>& bags = lookup.feature.bags;
        if (bags && bags->offsets) {
          needed.push_back(&*bags->offsets);
        }
        if (bags && bags->weights && lookup.learns && lookup.has_gradient) {
          needed.push_back(&*bags->weights);
        }
      }
      download_together(needed);
      for_each([](Lookups*, Lookup& lookup) {
        const auto& [table, weight, ids, bags, mode, name] = lookup.feature;
        lookup.job.table = weight;
        lookup.job.bags = bags ? checked_bags(*bags, ids.shape, weight) : Bags();
      });
    }
  }

  void allocate() {
    int64_t width = 0;
    at::ScalarType dtype = lookups[0].job.table.scalar_type();
    for (const Lookup& lookup : lookups) {
      width += columns_of(lookup);
      dtype = c10::promoteTypes(dtype, lookup.job.table.scalar_type());
    }
    const int64_t results = request_ != nullptr ? 1 : lookups[0].results;
    result = recycled_empty({results, width}, lookups[0].job.table.options().dtype(dtype));
    for (int64_t column = 0; Lookup& lookup : lookups) {
      const int64_t own = lookup.job.table.size(1);
      lookup.job.out =
          compat::view_of(result, dtype, {lookup.results, own},
                          {request_ != nullptr ? own : width, 1}, lookup.results > 0 ? column : 0);
      column += columns_of(lookup);
    }
  }

  static bool has_misses(const Lookup& lookup) {
    return count_misses(span_of(lookup.host_rows)) > 0;
  }

  [[nodiscard]] bool may_admit(const Lookup& lookup) const {
    return trains(lookup) && lookup.feature.mode.growing && has_misses(lookup);
  }

  // A later round must not fail once the first has changed the tables.
  void rehearse(Lookup& lookup) {
    const auto& [table, weight, ids, bags, mode, name] = lookup.feature;
    if (uses_[table] > 1 && table->ids_.rows() == 0 && !ids.category.empty() &&
        lookup.job.rows.numel() > 0 && (!ids.null.defined() || !ids.null.all().item<bool>())) {
      const std::string& category = categories_.try_emplace(table, ids.category).first->second;
      TORCH_CHECK_TYPE(category == ids.category, "columns that share a table cannot have both ",
                       hash::describe_category(category), " and ",
                       hash::describe_category(ids.category));
    }
    if (lookup.round > 0 && may_admit(lookup)) {
      const Ids::Admission admission(table->ids_, ids, lookup.host_rows.clone(), Admits::kByCount,
                                     kOnce);
      const bool evicts = !admission.evictions.dropped.empty();
      if (evicts || admission.row_count > table->ids_.rows()) {
        table->check_change(weight, evicts);
      }
    }
  }

  // Activation checkpointing makes a call again during the backward pass.
  static void repeat(const Lookup& lookup) {
    Table& table = *lookup.feature.table;
    const History& history = table.ids_.history();
    const bool is_exact = remembers_calls(table)
                              ? table.recent_calls_.restore(lookup.host_rows, history)
                              : history.has_only_grown(table.last_trained_) || !has_misses(lookup);
    TORCH_CHECK(is_exact,
                "activation checkpointing cannot repeat this lookup, as one of its ids has been "
                "evicted or moved since, or as it is not among the last ",
                RecentCalls::kRemembered,
                " training calls. Look the ids up outside the checkpointed function");
  }

  static bool remembers_calls(const Table& table) {
    return table.settings_.min_count > 1 || table.settings_.max_rows;
  }

  void plan(Lookup& lookup, std::list<Table::Admitting>& admitting) {
    auto& [table, weight, ids, bags, mode, name] = lookup.feature;
    if (table->ids_.history().now().admissions != lookup.moment.admissions) {
      lookup.job.rows = lookup.host_rows = table->ids_.find(ids).cpu();
    }
    if (trains(lookup)) {
      if (lookup.round > 0 && table->settings_.max_rows && may_admit(lookup)) {
        pool(std::exchange(jobs_, {}));  // before their rows are evicted
      }
      const Table::Admitting& own = admitting.emplace_back(
          *table, weight, ids, lookup.host_rows, mode.growing ? Admits::kByCount : Admits::kNone,
          request_ != nullptr ? request_->occurrences[&lookup - lookups.data()] : kOnce);
      lookup.job.rows = own.admission.words.defined() ? lookup.host_rows : lookup.job.rows;
    } else if (lookup.learns) {
      repeat(lookup);
      lookup.job.rows = lookup.host_rows;
    }
  }

  // The other ranks get their rows before this one knows whether the call stands.
  void exchange(const std::list<Table::Admitting>& admitting) {
    std::vector<Preview> previews;
    std::vector<PoolJob> jobs;
    std::vector<at::Tensor> reserved;
    previews.reserve(lookups.size());
    jobs.reserve(lookups.size());
    for (auto next = admitting.begin(); const Lookup& lookup : lookups) {
      jobs.push_back({lookup.job.table, lookup.host_rows, lookup.job.bags, lookup.job.out});
      previews.push_back(trains(lookup) ? next++->preview(jobs.back()) : Preview{jobs.back()});
      if (const at::Tensor& rows = previews.back().new_rows; rows.defined() && !rows.is_cpu()) {
        reserved.push_back(rows.new_empty({8 * rows.size(0)}, at::kLong));  // for the commit
      }
    }
    pool_previews(std::move(previews));
    request_->exchange(result, jobs);
  }

  void run(size_t round) {
    const auto in_round = [round](const Lookup& lookup) { return lookup.round == round; };
    std::list<Table::Admitting> admitting;
    for_each(
        [&](Lookups*, Lookup& lookup) { in_round(lookup) ? plan(lookup, admitting) : void(); });
    const auto rows_of = [](const Lookup& lookup) -> const at::Tensor& {
      return lookup.host_rows.defined() ? lookup.host_rows : lookup.job.rows;
    };
    const auto changes = [](const Table::Admitting& each) { return each.admission.changes(); };
    if (request_ != nullptr) {
      exchange(admitting);
    } else if (round == 0 && std::ranges::any_of(admitting, changes)) {
      std::vector<at::Tensor> reserved;
      for (const Lookup& lookup : lookups) {
        reserve_for_pool(lookup.job, reserved);
      }
    }
    std::vector<Stamp> stamps;
    stamps.reserve(admitting.size());
    auto next = admitting.begin();
    for (Lookup& lookup : lookups) {
      if (!in_round(lookup)) {
        continue;
      }
      Table& table = *lookup.feature.table;
      if (trains(lookup)) {
        stamps.push_back(next->commit());
        const Ids::Admission& admission = next++->admission;
        table.misses_.add(admission.misses);
        if (remembers_calls(table)) {
          table.recent_calls_.add(lookup.host_rows, admission.too_early, table.ids_.history());
        }
        table.last_trained_ = table.ids_.history().now();
      } else if (!repeats_) {
        table.misses_.add(rows_of(lookup));
      }
      table.lookups_ += repeats_ ? 0 : lookup.job.rows.numel();
      lookup.moment = table.ids_.history().now();
      if (request_ == nullptr) {
        jobs_.reserve(lookups.size());
        jobs_.push_back(lookup.job);
      }
    }
    apply_stamps(stamps, torch_threads());
  }

  static inline const Occurrences kOnce;

  const ShardCall* request_;
  const bool repeats_ = compat::in_backward();
  ska::flat_hash_map<Table*, size_t> uses_;
  std::map<Table*, std::string> categories_;  // of the first ids of tables that have none
  size_t rounds_ = 1;
  std::vector<std::unique_lock<UseLock>> locks_;
  std::vector<std::shared_ptr<UseLock::ReadGuard>> guards_;
  std::vector<PoolJob> jobs_;  // that are yet to run
};

namespace {

std::vector<Feature> only(Feature feature) {
  std::vector<Feature> features;
  features.push_back(std::move(feature));
  return features;
}

}  // namespace

void Feature::drop_single_bags() {
  if (bags && !bags->offsets && !bags->weights && ids.shape.size() == 1) {
    bags.reset();
  }
}

int64_t Feature::results() const {
  const int64_t count = c10::multiply_integers(ids.shape);
  hash::Table::check_capacity(count);
  return bags ? count_bags(*bags, c10::fromIntArrayRefSlow(ids.shape)).expect_int() : count;
}

void Feature::check_beside(const Feature& first) const {
  TORCH_CHECK_VALUE(results() == first.results(), "all columns must have one length, but '",
                    first.name.value_or(""), "' has ", first.results(),
                    " examples and this one has ", results());
  TORCH_CHECK(weight.device() == first.weight.device(),
              "all tables of a collection must be on one device, but that of '",
              first.name.value_or(""), "' is on ", first.weight.device(), " and this one is on ",
              weight.device());
}

Found look_up(Feature feature) {
  std::vector<int64_t> shape = feature.bags ? std::vector<int64_t>{0} : feature.ids.shape;
  std::optional<Bags> learned;
  if (feature.bags && feature.bags->weights && feature.bags->weights->requires_grad()) {
    learned = checked_bags(*feature.bags, feature.ids.shape, feature.weight);
    feature.bags.reset();
  }
  Found found = Lookups(only(std::move(feature)), nullptr).finish();
  if (learned) {
    found.result = weighted_sums(found.result, *learned);
  } else if (shape.size() != 1) {
    shape.push_back(found.result.size(1));
    found.result = found.result.view(shape);
  }
  return found;
}

Found look_up_together(std::vector<Feature> features) {
  TORCH_CHECK_VALUE(!features.empty(), "a collection needs at least one feature");
  std::ranges::for_each(features, &Feature::drop_single_bags);
  return Lookups(std::move(features), nullptr).finish();
}

Found look_up_for_ranks(std::vector<Feature> features, const ShardCall& call) {
  return Lookups(std::move(features), &call).finish();
}

std::tuple<at::Tensor, at::Tensor, Moment> evaluate(Feature feature) {
  const Lookups call(only(std::move(feature)), nullptr);
  return {call.result, call.lookups[0].job.rows, call.lookups[0].moment};
}

}  // namespace pinion::embedding
