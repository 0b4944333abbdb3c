// Saves and loads a table, and keeps the optimizers' state with its ids.
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>

#include "backend/torch/compat_autograd.h"
#include "ops/embedding/table.h"

namespace pinion::embedding {
namespace {

int64_t count_writes(const std::vector<RowColumn>& columns) {
  int64_t writes = 0;
  for (const RowColumn& column : columns) {
    writes += compat::write_count(column.tensor);
  }
  return writes;
}

bool has_tensor(const std::vector<RowColumn>& columns, const at::Tensor& tensor) {
  return std::ranges::any_of(columns,
                             [&](const RowColumn& each) { return each.tensor.is_same(tensor); });
}

}  // namespace

Entries Table::save() {
  const c10::InferenceMode normal_tensors(false);
  // A hook in a backward pass would wait for that pass for ever.
  const bool lends = !compat::in_backward();
  const std::unique_lock lock = lends ? exclusive() : std::unique_lock<UseLock>();
  const auto held = lends ? nullptr : read_guard();
  Entries entries = packed(saved(), ids_.digest());
  if (const at::Tensor own = weight_.lock(); own.defined()) {
    lends ? loans_.lend(own, entries) : void();
    entries["weight"] = own.detach();
  }
  return entries;
}

Entries Table::fields() {
  const auto held = read_guard();
  Entries entries = fields_of(saved());
  entries["keys"] = entries["keys"].clone();
  return entries;
}

void Table::load(const Entries& entries) {
  TORCH_CHECK(!compat::in_backward(), "cannot load an embedding during a backward pass");
  lock_->lock(hooks_.while_waiting);  // not exclusive(), which a damaged table refuses
  const std::unique_lock lock(*lock_, std::adopt_lock);
  load_locked(entries, false);
}

void Table::follow(Table& other) {
  if (digest() != other.digest()) {
    take_ids_of(other);
  }
  // A copy of the other's candidates would stay here after the other has erased them.
  auto held = read_guard();
  const bool has_candidates = ids_.has_candidates();
  held->release();
  if (has_candidates && this != &other) {
    const std::unique_lock lock = exclusive();
    ids_.forget_candidates();
  }
}

void Table::take_ids_of(Table& other) {
  auto held = other.read_guard();
  Entries entries = other.fields();
  entries["weight"] = other.weight().detach();
  held->release();
  entries.erase("seed");
  entries.erase("initializer");
  const std::unique_lock lock = exclusive();
  check_change(weight(), true);
  load_locked(entries, true);
}

void Table::clear() {
  const std::unique_lock lock = exclusive();
  const at::Tensor own = weight();
  if (ids_.rows() > 0) {
    check_change(own, true);
  }
  Entries entries = fields_of(at::arange(0), hash::kNumberKind);
  entries["weight"] = own.detach().narrow(0, 0, 0);
  load_locked(entries, false);
}

void Table::load_locked(const Entries& entries, bool keeps_own_rows) {
  const c10::InferenceMode normal_tensors(false);
  const at::AutoGradMode no_gradient(false);
  const at::Tensor own = weight();
  const Saved given = read_saved(entries);
  TORCH_CHECK_VALUE(entries.contains("weight"), "the entry 'weight' is missing");
  const at::Tensor& rows = entries.at("weight");
  TORCH_CHECK_VALUE(rows.sizes() == at::IntArrayRef({given.ids.keys.count(), settings_.width}),
                    given.ids.keys.count(), " ids and rows of ", settings_.width,
                    " do not fit a weight of shape ", rows.sizes());
  Ids ids(given.ids, limits(), own.device());
  check_digest(entries, ids.digest());
  const at::Tensor old_rows = ids.succeed(ids_);
  const bool same_shape = own.sizes() == rows.sizes();
  const bool same_ids = same_shape && old_rows.equal(at::arange(ids_.rows()));
  if (!same_ids && hooks_.check_load) {
    hooks_.check_load(own);
  }
  const bool has_values = same_shape && compat::is_plain(own) && compat::is_plain(rows) &&
                          own.const_data_ptr() == rows.const_data_ptr();
  const bool moves = !has_values && !same_ids;
  const at::Tensor kept = same_ids ? at::Tensor() : rows_to_keep(own);

  // State that has been written since its optimizer's step is from a checkpoint too.
  for (const auto& weak : states_) {
    if (const auto state = weak.lock(); state && state->writes != count_writes(state->columns)) {
      *state = {};
    }
  }
  std::vector<std::pair<at::Tensor, at::Tensor>> replaced;
  for (const RowColumn& column : same_ids ? std::vector<RowColumn>() : columns(own)) {
    if (!column.tensor.is_same(own)) {
      replaced.emplace_back(column.tensor, reordered(column, old_rows, rows));
    }
  }
  if (moves) {
    const c10::InferenceMode like_weight(own.is_inference());
    replaced.emplace_back(own, keeps_own_rows
                                   ? reordered({own, std::nullopt}, old_rows, rows)
                                   : growable_empty(rows.sizes(), own.options()).copy_(rows));
  } else if (!has_values) {
    const c10::InferenceMode like_weight(own.is_inference());
    own.detach().copy_(rows);
    ++own_writes_;
  }
  for (const auto& [tensor, contents] : replaced) {
    replace_contents(tensor, contents);
  }
  ids_ = std::move(ids);
  if (!same_ids) {
    tell_watchers([](Changes& changes) { changes.lose_track(); });
  }
  seed_ = given.seed.value_or(seed_);
  initializer_ = given.initializer.value_or(initializer_);
  checkpoint_ = ids_.history().now();
  note_change(own, moves, kept);
  loans_.forget_writes(own);
}

std::vector<RowColumn> Table::columns(const at::Tensor& weight) {
  std::vector<RowColumn> columns{{weight, std::nullopt}};
  const auto add = [&](const RowColumn& column) {
    // One of another length has been resized by someone else, and its next step will report that.
    if (column.tensor.defined() && column.tensor.size(0) == ids_.rows() &&
        !has_tensor(columns, column.tensor)) {
      columns.push_back(column);
    }
  };
  add({weight.grad(), 0});
  for (const auto& weak : states_) {
    if (const auto state = weak.lock()) {
      std::ranges::for_each(state->columns, add);
    }
  }
  return columns;
}

void Table::attach(const std::shared_ptr<OptimizerState>& state, std::vector<RowColumn> columns,
                   Arrival arrival) {
  const History& history = ids_.history();
  std::vector<std::shared_ptr<OptimizerState>> others;  // none may be freed under the lock
  std::unique_lock among_readers(fork_safe_mutex());
  const bool was_attached = state->attached.has_value();
  const Moment then = state->attached.value_or(checkpoint_);
  std::vector<RowColumn> arrived =
      arrival == Arrival::kCurrent ? std::vector<RowColumn>() : columns;
  for (const auto& weak : states_) {  // an optimizer that wraps another has the same tensors
    if (const auto& each = others.emplace_back(weak.lock())) {
      std::erase_if(arrived,
                    [&](const RowColumn& own) { return has_tensor(each->columns, own.tensor); });
    }
  }
  among_readers.unlock();
  const bool is_unchanged = history.has_only_grown(then) && then.rows == ids_.rows();
  std::vector<std::pair<at::Tensor, at::Tensor>> replaced;
  for (const RowColumn& column : arrived) {
    const auto& [tensor, fill] = column;
    const int64_t rows = tensor.size(0);
    if (arrival == Arrival::kUnsure && !was_attached && (is_unchanged || rows != then.rows)) {
      return;
    }
    if (rows == ids_.rows() && (is_unchanged || rows != then.rows)) {
      continue;
    }
    const PlainTensors plain;
    const bool is_unused = fill && !tensor.is_sparse() && tensor.eq(*fill).all().item<bool>();
    TORCH_CHECK_VALUE(
        is_unused || rows == then.rows || (rows < then.rows && arrival == Arrival::kFirstRows),
        "optimizer state of ", rows, " rows does not fit an embedding that had ", then.rows,
        ". Load the model and the optimizer from one checkpoint");
    const at::Tensor old_rows =
        at::full({ids_.rows() + 1}, -1, at::kLong);  // the last takes the -1s
    if (const at::Tensor all = at::arange(rows); !is_unused) {
      old_rows.index_put_({history.follow(all, then)}, all);
    }
    replaced.emplace_back(tensor, reordered(column, old_rows.slice(0, 0, -1), weight()));
  }
  for (const auto& [tensor, contents] : replaced) {
    replace_contents(tensor, contents);
  }
  const int64_t writes = count_writes(columns);
  OptimizerState next{.columns = std::move(columns), .writes = writes, .attached = history.now()};
  among_readers.lock();
  if (!was_attached) {
    std::erase_if(states_, [&](const auto& weak) {
      return weak.expired() || !(weak.owner_before(state) || state.owner_before(weak));
    });
    states_.push_back(state);
  }
  std::swap(*state, next);
  among_readers.unlock();  // before the old columns may be freed
}

void Table::mark_checkpoint() {
  const auto held = read_guard();
  const std::scoped_lock among_readers(fork_safe_mutex());
  checkpoint_ = ids_.history().now();
}

int64_t Table::checkpoint_rows() const {
  const std::scoped_lock among_readers(fork_safe_mutex());
  return checkpoint_.rows;
}

}  // namespace pinion::embedding
