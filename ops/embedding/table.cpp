// The changes of a table's ids and rows.
#include "ops/embedding/table.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/flat_hash_map.h>

#include <cmath>

#include "backend/torch/compat_autograd.h"
#include "backend/torch/process_state.h"
#include "backend/torch/threads.h"
#include "ops/embedding/nulls.h"
#include "ops/embedding/vectors.h"
#include "ops/hash/live_objects.h"
#include "ops/memory/recycled.h"

namespace pinion::embedding {
namespace {

using Admits = Ids::Admission::Admits;

Settings checked(const Settings& settings) {
  const auto require = [](const char* name, int64_t value) {
    TORCH_CHECK_VALUE(value >= 1, name, " must be at least 1, not ", value);
    TORCH_CHECK_VALUE(value <= kMaxRows, name, " must be at most ", kMaxRows, ", not ", value);
  };
  require("embedding_dim", settings.width);
  require("min_count", settings.min_count);
  require("max_rows", settings.max_rows.value_or(1));
  TORCH_CHECK_VALUE(settings.init_std >= 0 && std::isfinite(settings.init_std),
                    "init_std must be finite and at least 0, not ", settings.init_std);
  TORCH_CHECK_VALUE(settings.eviction == "lru" || settings.eviction == "lfu",
                    "eviction must be 'lru' or 'lfu', not '", settings.eviction, "'");
  return settings;
}

}  // namespace

Table::Table(const Settings& settings, const at::Tensor& weight, Hooks hooks)
    : settings_(checked(settings)),
      hooks_(std::move(hooks)),
      weight_(weight),
      recycling_(keep_recycling()),
      initializer_{.scale = settings.init_std},
      ids_(IdRecords::of(at::empty({0}, at::kLong), hash::kNumberKind), limits(), weight.device()) {
}

std::shared_ptr<Table> Table::create(const Settings& settings, const at::Tensor& weight,
                                     const Hooks& hooks, const std::optional<Entries>& entries) {
  const PlainTensors plain;
  watch_forks();
  auto table = hash::LiveObjects<Table>::adopt(new Table(settings, weight, hooks), &Table::id_);
  table->handle_ = at::scalar_tensor(table->id_, at::kLong);
  const bool has_seed = entries && (entries->contains("ids") || entries->contains("seed"));
  table->seed_ = settings.seed || has_seed ? settings.seed.value_or(0)
                                           : at::empty({}, at::kLong).random_().item<int64_t>();
  if (entries) {
    table->load(*entries);
  }
  return table;
}

std::shared_ptr<Table> Table::of(const at::Tensor& handle) {
  return hash::LiveObjects<Table>::find(*handle.const_data_ptr<int64_t>());
}

at::Tensor Table::weight() const {
  at::Tensor weight = weight_.lock();
  TORCH_CHECK(weight.defined(), "this embedding's weight has been replaced behind its back");
  return weight;
}

std::shared_ptr<UseLock::ReadGuard> Table::read_guard(bool urgent) {
  const bool in_backward = compat::in_backward();
  std::shared_ptr<UseLock::ReadGuard> guard = lock_->read_guard(urgent || in_backward);
  if (in_backward || !loans_.unsettled()) {
    return guard;
  }
  const std::unique_lock lock = exclusive();
  return lock_->read_guard(true);
}

std::unique_lock<UseLock> Table::exclusive() {
  TORCH_CHECK(!compat::in_backward(), "cannot change an embedding during a backward pass");
  lock_->lock(hooks_.while_waiting);
  std::unique_lock lock(*lock_, std::adopt_lock);
  settle_loans();
  return lock;
}

// Backward passes and steps take their guards in any order, so a writer never waits for one lock
// while it has another.
std::vector<std::unique_lock<UseLock>> Table::lock_together(std::span<Table* const> tables) {
  std::vector<std::unique_lock<UseLock>> locks;
  locks.reserve(tables.size());
  for (Table* busy = tables.empty() ? nullptr : tables[0]; busy != nullptr;) {
    locks.clear();
    Table* const first = std::exchange(busy, nullptr);
    locks.push_back(first->exclusive());
    for (auto next = tables.begin(); busy == nullptr && next != tables.end(); ++next) {
      if (Table* table = *next; table != first) {
        locks.emplace_back(*table->lock_, std::try_to_lock) ? table->settle_loans()
                                                            : void(busy = table);
      }
    }
  }
  return locks;
}

void Table::settle_loans() {
  if (const Entries written = loans_.settle(weight_.lock()); !written.empty()) {
    try {
      load_locked(written, false);
    } catch (const c10::ValueError& error) {
      TORCH_CHECK_VALUE(
          false, "this embedding's state_dict was overwritten in place with a damaged one: ",
          error.what_without_backtrace(), ". Load a whole one with load_state_dict()");
    }
  }
}

void Table::check_weight(const at::Tensor& weight) const {
  TORCH_CHECK_TYPE(!compat::is_wrapper(weight) && !weight.is_meta(),
                   "an embedding needs a plain weight with memory to look ids up in. To export or "
                   "trace a model, call eval() first");
  TORCH_CHECK(weight.sizes() == at::IntArrayRef({ids_.rows(), settings_.width}),
              "the embedding has ", ids_.rows(), " ids and rows of ", settings_.width,
              ", but its weight has the shape ", weight.sizes(),
              ". Set rows together with their ids, by update() or load_state_dict()");
}

void Table::check_ids(const hash::Column& ids, const at::Tensor& weight) const {
  check_weight(weight);
  hash::Table::check_capacity(c10::multiply_integers(ids.shape));
  for (const hash::Run& run : ids.runs) {
    TORCH_CHECK(run.values.is_cpu() || run.values.device() == weight.device(),
                "the embedding is on ", weight.device(), " and the ids on ", run.values.device(),
                ", but they must be on the same device; move one with .to()");
  }
}

void Table::check_change(const at::Tensor& weight, bool reassigns) const {
  TORCH_CHECK(weight_.is(weight),
              "an embedding cannot admit ids through a stand-in for its weight, as under "
              "DataParallel, FSDP, "
              "pruning or functional_call. Admit them first, and set `growing = False`");
  hooks_.check_change(weight, reassigns);
}

at::Tensor Table::rows_to_keep(const at::Tensor& weight) const {
  return std::ranges::all_of(kept_, &compat::WeakTensor::expired) ? at::Tensor() : weight.detach();
}

void Table::note_change(const at::Tensor& weight, bool reassigned,
                        const at::Tensor& old_rows) noexcept {
  if (reassigned) {
    for (const compat::WeakTensor& each : std::exchange(kept_, {})) {
      if (const at::Tensor kept = each.lock(); kept.defined() && old_rows.defined()) {
        kept.set_data(old_rows);
      }
    }
    loans_.clear();
    compat::mark_replaced(weight);
    ++own_writes_;
  }
  compat::refresh_leaf_shape(weight);
}

void Table::mark_written() {
  compat::mark_written(weight());
  ++own_writes_;
}

Table::Contents Table::watch(const std::shared_ptr<Changes>& changes) {
  const at::Tensor own = weight();
  check_weight(own);
  std::erase_if(watchers_,
                [&](const auto& each) { return each.expired() || each.lock() == changes; });
  watchers_.push_back(changes);
  return {ids_.index(), own};
}

Table::Admitting::Admitting(Table& table, const at::Tensor& weight, const hash::Column& ids,
                            at::Tensor found, Admits admits, const Occurrences& occurrences)
    : admission(table.ids_, ids, std::move(found), admits, occurrences),
      table_(table),
      weight_(weight),
      evicted_(std::ssize(admission.evictions.dropped)),
      admitted_(admission.row_count - table.ids_.rows() + evicted_),
      old_rows_(evicted_ > 0 ? table.rows_to_keep(weight) : at::Tensor()) {
  if (admitted_ > 0) {
    table.check_change(weight, evicted_ > 0);
    table.tell_watchers([&](Changes& changes) {
      changes.note_leaving(table.ids_.index(), admission.evictions.dropped);
    });
    change_.emplace(table.columns(weight), admission.row_count, admission.evictions,
                    [&](const at::Tensor& rows, int64_t first) {
                      initialize_rows(rows, admission.words.narrow(0, first, rows.size(0)),
                                      table.seed_, table.initializer_);
                    });
  }
}

Preview Table::Admitting::preview(const PoolJob& job) const {
  if (admitted_ == 0) {
    return {job};
  }
  Preview preview{job, at::empty({admitted_, job.table.size(1)}, job.table.options())};
  initialize_rows(preview.new_rows, admission.words, table_.seed_, table_.initializer_);
  ska::flat_hash_map<int64_t, int64_t> reused;
  for (int64_t next = admitted_ - evicted_; const int64_t row : admission.evictions.dropped) {
    reused[row] = next++;
  }
  const int64_t old_rows = table_.ids_.rows();
  preview.job.rows = job.rows.clone();
  for (const int64_t position : span_of(admission.missed)) {
    if (int64_t& row = span_of(preview.job.rows)[position]; row >= 0) {
      row = Preview::kFirstNewRow - (row >= old_rows ? row - old_rows : reused.at(row));
    }
  }
  return preview;
}

Stamp Table::Admitting::commit() {
  const Stamp stamp = admission.commit([&] {
    if (change_) {
      table_.tell_watchers(
          [&](Changes& changes) { changes.follow(admission.evictions, admission.row_count); });
      change_->commit();
      table_.note_change(weight_, evicted_ > 0, old_rows_);
    }
  });
  table_.admitted_ += admitted_;
  table_.evicted_ += evicted_;
  return stamp;
}

void Table::set_share(const Share& share) {
  const std::unique_lock lock = exclusive();
  ids_.set_share(share);
}

at::Tensor Table::find(hash::Column ids, const std::optional<hash::Column>& padding) {
  const auto held = read_guard();
  ids.null = nulls_of(ids, padding);
  return ids_.find(ids).view(ids.shape);
}

void Table::update(hash::Column ids, const at::Tensor& rows,
                   const std::optional<hash::Column>& padding) {
  const std::unique_lock lock = exclusive();
  const at::Tensor own = weight();
  check_ids(ids, own);
  at::DimVector shape(ids.shape.begin(), ids.shape.end());
  shape.push_back(settings_.width);
  TORCH_CHECK_VALUE(rows.sizes() == at::IntArrayRef(shape), "update: these ids need rows of shape ",
                    shape, ", not ", rows.sizes());
  const PlainTensors plain;
  ids.null = nulls_of(ids, padding);
  const Occurrences once;
  Admitting admitting(*this, own, ids, ids_.find(ids).cpu(), Admits::kAll, once);
  const at::Tensor& own_rows = admitting.admission.rows;
  ska::flat_hash_map<int64_t, int64_t> last_positions;
  for (int64_t position = 0; const int64_t row : span_of(own_rows)) {
    last_positions[row] = position++;
  }
  last_positions.erase(-1);
  const at::Tensor positions = at::empty({std::ssize(last_positions)}, at::kLong);
  std::ranges::transform(last_positions, span_of(positions).begin(),
                         &std::pair<int64_t, int64_t>::second);
  const at::Tensor values =
      read_rows(rows.reshape({-1, settings_.width}), positions).to(own.options());
  apply_stamps(std::array{admitting.commit()}, torch_threads());
  for (const auto& [tensor, fill] : columns(own)) {
    if (!fill) {  // the weight, and the optimizers' copies of it
      write_rows(tensor, own_rows.take(positions), values.to(tensor.options()));
    }
  }
  mark_written();
}

at::Tensor Table::erase(const hash::Column& ids) {
  const std::unique_lock lock = exclusive();
  const PlainTensors plain;
  const at::Tensor own = weight();
  check_ids(ids, own);
  Ids::Erasure erasure(ids_, ids);
  at::Tensor present = erasure.present.to(own.device());
  if (erasure.moves.dropped.empty()) {
    erasure.commit([] {});
    return present;
  }
  check_change(own, true);
  const at::Tensor old_rows = rows_to_keep(own);
  const int64_t rows = ids_.rows() - std::ssize(erasure.moves.dropped);
  tell_watchers(
      [&](Changes& changes) { changes.note_leaving(ids_.index(), erasure.moves.dropped); });
  RowChange change(columns(own), rows, erasure.moves, nullptr);
  erasure.commit([&] {
    tell_watchers([&](Changes& changes) { changes.follow(erasure.moves, rows); });
    change.commit();
    note_change(own, true, old_rows);
  });
  return present;
}

hash::Column Table::expire(int64_t idle_calls) {
  TORCH_CHECK_VALUE(idle_calls >= 0, "idle_calls must be at least 0, not ", idle_calls);
  const std::unique_lock lock = exclusive();
  const PlainTensors plain;
  const Index& index = ids_.index();
  hash::Column idle =
      hash::column_of(index.keys(tensor_of(ids_.usage().idle_rows(idle_calls))), index.type().kind);
  erase(idle);
  return idle;
}

void Table::initialize(const Initializer& initializer, bool redraws) {
  const Initializer valid = checked(initializer);
  const std::unique_lock lock = exclusive();
  if (const at::Tensor own = weight(); redraws && !own.is_meta() && ids_.rows() > 0) {
    const PlainTensors plain;
    check_weight(own);
    const at::Tensor rows = own.contiguous();
    initialize_rows(rows, words_of(ids_.index().keys(), ids_.index().type().kind), seed_, valid);
    own.copy_(rows);
    mark_written();
  }
  initializer_ = valid;
}

std::pair<Keys, hash::KeyType> Table::keys() {
  const auto held = read_guard();
  const Keys keys = ids_.index().keys();
  return {keys.text ? keys : keys.items.clone(), ids_.index().type()};
}

hash::KeyType Table::key_type() {
  const auto held = read_guard();
  return ids_.index().type();
}

uint64_t Table::digest() {
  const auto held = read_guard();
  return ids_.digest();
}

Initializer Table::initializer() {
  const auto held = read_guard();
  return initializer_;
}

std::map<std::string, int64_t> Table::stats() {
  const auto held = read_guard();
  return {{"rows", ids_.rows()},       {"nbytes", ids_.nbytes()}, {"lookups", lookups_},
          {"misses", misses_.total()}, {"admitted", admitted_},   {"evicted", evicted_}};
}

hash::Column Table::column_of(const Keys& ids) {
  const std::string kind = key_type().kind;
  if (ids.text) {
    return hash::column_of(ids, hash::is_text_kind(kind) ? kind : hash::kStrKind);
  }
  const bool is_time = hash::is_time_kind(kind) && ids.items.scalar_type() == at::kLong;
  return hash::column_of(ids.items.detach(), is_time ? kind : hash::kNumberKind);
}

std::pair<at::Tensor, uint64_t> Table::rows(bool differentiable) {
  const auto held = read_guard();
  const at::Tensor own = weight();
  std::vector<Source> sources;
  if (differentiable) {
    sources.push_back({.values = own, .table = weak_from_this(), .moment = ids_.history().now()});
  }
  return {with_gradient(own.detach(), std::move(sources)), ids_.digest()};
}

std::pair<at::Tensor, int64_t> Table::follow_rows(const at::Tensor& rows, const Moment& since) {
  const auto held = read_guard();
  if (compat::in_backward()) {
    compat::after_backward([held] { held->release(); });
  }
  return {ids_.history().follow(rows, since), ids_.rows()};
}

void Table::replace_rows(const std::function<void()>& assign) {
  const std::unique_lock lock = exclusive();
  assign();
  const PlainTensors plain;
  ids_.move_to(weight().device());
}

at::Tensor Table::keep_rows() {
  const std::unique_lock lock = exclusive();
  const PlainTensors plain;
  at::Tensor kept = at::empty({0, settings_.width}, weight().options());
  std::erase_if(kept_, std::mem_fn(&compat::WeakTensor::expired));
  kept_.emplace_back(kept);
  return kept;
}

}  // namespace pinion::embedding
