#include "ops/embedding/core.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/InferenceMode.h>

#include <cmath>

#include "backend/torch/compat_autograd.h"
#include "backend/torch/process_state.h"
#include "ops/hash/live_objects.h"
#include "ops/memory/recycled.h"

namespace pinion::embedding {
namespace {

// What a change allocates must stay trainable, whatever mode its call is in.
struct PlainTensors {
  c10::InferenceMode normal{false};
  at::AutoGradMode no_gradient{false};
  at::AutoDispatchBelowADInplaceOrView below_autograd;
};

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
  return settings;
}

int64_t draw_seed() {
  return at::empty({}, at::kLong).random_().item<int64_t>();
}

void check_id_device(const hash::Column& ids, const at::Tensor& weight) {
  for (const hash::Run& run : ids.runs) {
    TORCH_CHECK(run.values.is_cpu() || run.values.device() == weight.device(),
                "the embedding is on ", weight.device(), " and the ids on ", run.values.device(),
                ", but they must be on the same device; move one with .to()");
  }
}

// A copy to compare later calls with. Only a column of one type has it.
std::optional<Keys> signature_of(const hash::Column& ids) {
  if (ids.runs.size() != 1) {
    return std::nullopt;
  }
  const auto copy = [](const at::Tensor& tensor) {
    return tensor.to(at::kCPU, tensor.scalar_type(), false, true);
  };
  return Keys(copy(ids.runs[0].values), ids.text ? std::optional(copy(*ids.text)) : std::nullopt);
}

// For each row of `index`, the row that its id has in `old`, or -1.
at::Tensor rows_in(const Index& old, const Index& index) {
  if (old.roster().rows() == 0 ||
      index.table().type().category() != old.table().type().category()) {
    return at::full({index.roster().rows()}, -1, at::kLong);
  }
  const hash::Column ids = hash::column_of(index.keys().first.to(at::kCPU), index.table().kind);
  return old.find(hash::encode_query(ids, old.table())).cpu();
}

}  // namespace

Core::Core(const Settings& settings, at::Device device, Hooks hooks, std::optional<int64_t> seed)
    : settings_(checked(settings)),
      hooks_(std::move(hooks)),
      recycling_(keep_recycling()),
      seed_(seed ? *seed : draw_seed()),
      index_(at::empty({0}, at::kLong), hash::kNumberKind, Roster(limits()), device) {}

std::shared_ptr<Core> Core::create(const Settings& settings, at::Device device, const Hooks& hooks,
                                   std::optional<int64_t> saved_seed) {
  const PlainTensors plain;
  watch_forks();
  return hash::LiveObjects<Core>::adopt(
      new Core(settings, device, hooks, settings.seed ? settings.seed : saved_seed), &Core::id_);
}

at::Tensor Core::handle() const {
  const PlainTensors plain;
  return at::scalar_tensor(id_, at::kLong);
}

std::shared_ptr<Core> Core::with_id(int64_t id) {
  return hash::LiveObjects<Core>::find(id);
}

std::shared_ptr<UseLock::ReadGuard> Core::read_guard() {
  const bool in_backward = compat::in_backward();
  std::shared_ptr<UseLock::ReadGuard> guard = lock_->read_guard(in_backward);
  if (in_backward || !has_loans_ || !loans_.unsettled()) {
    return guard;
  }
  const std::unique_lock lock = exclusive();
  return lock_->read_guard(true);
}

std::unique_lock<UseLock> Core::exclusive() {
  std::unique_lock lock(*lock_);
  settle();
  return lock;
}

void Core::settle() {
  if (const Loans::Loan* loan = loans_.overwritten()) {
    try {
      load_locked(loan->owner.lock(), Entries(loan->entries));
    } catch (const c10::ValueError& error) {
      TORCH_CHECK_VALUE(
          false, "this embedding's state_dict was overwritten in place with a damaged one: ",
          error.what_without_backtrace(), ". Load a whole one with load_state_dict()");
    }
  }
  loans_.forget_dropped();
  has_loans_ = !loans_.empty();
}

void Core::check_weight(const at::Tensor& weight) const {
  const int64_t rows = index_.roster().rows();
  TORCH_CHECK(weight.sizes() == at::IntArrayRef({rows, settings_.width}), "the embedding has ",
              rows, " ids and rows of ", settings_.width, ", but its weight has the shape ",
              weight.sizes(),
              ". Only one module can add rows to a weight; share the module instead");
}

std::unique_ptr<RowChange> Core::plan_change(const at::Tensor& weight, const RowEdit& edit) {
  const bool reassigns = edit.dropped.numel() > 0;
  std::vector<Follower> followers = hooks_.prepare(weight, edit.row_count, reassigns);
  TORCH_CHECK(
      weight.is_leaf() && compat::is_plain(weight),
      "an embedding can change its ids only while its weight is a plain parameter with memory");
  if (reassigns) {
    loans_.detach_from(weight);
  }
  loans_.ids_changed();
  return std::make_unique<RowChange>(edit, std::move(followers), pending_.rows());
}

at::Tensor Core::train(const at::Tensor& weight, const hash::Column& ids, const Bags& bags,
                       bool growing, const std::optional<ShardCall>& request, int64_t& misses) {
  const PlainTensors plain;
  Index::Admission admission(index_, ids, growing, request ? request->occurrences : std::nullopt);
  const at::Tensor evicted = admission.evicted();
  const int64_t admitted = admission.appended() + evicted.numel();
  std::unique_ptr<RowChange> change;
  if (admitted > 0) {
    change = plan_change(weight, {.row_count = weight.size(0) + admission.appended(),
                                  .dropped = evicted,
                                  .words = admission.admitted_words(),
                                  .seed = seed_,
                                  .deviation = settings_.init_std});
  }
  std::vector<at::Tensor> room;
  if (admitted > 0 || !index_.roster().is_direct()) {
    room = room_to_pool(weight, admission.rows().numel(), bags);
  }
  if (request) {
    request->agree(admission.rows());
  }
  admission.commit();
  if (change) {
    change->commit();
  }
  admitted_ += admitted;
  evicted_ += evicted.numel();
  misses = admission.misses();
  return admission.rows();
}

at::Tensor Core::find(const hash::Column& ids) {
  const PlainTensors plain;
  return index_.find(hash::encode_query(ids, index_.table()));
}

std::pair<at::Tensor, bool> Core::forward(const at::Tensor& weight, const hash::Column& ids,
                                          const std::optional<BagInput>& input, Mode mode,
                                          const std::optional<ShardCall>& request) {
  check_id_device(ids, weight);
  TORCH_CHECK_TYPE(!compat::is_wrapper(weight) && !weight.is_meta(),
                   "an embedding needs a plain weight with memory to look ids up in");
  const int64_t count = c10::multiply_integers(ids.shape);
  hash::Table::check_capacity(count);
  Bags bags;
  if (input) {
    bags = make_bags(*input, c10::fromIntArrayRefSlow(ids.shape), weight);
    check_offsets(bags, count);
  }
  // Activation checkpointing repeats a call during the backward pass.
  const bool repeats = compat::in_backward();
  const bool trains = mode.training && !repeats;
  const std::unique_lock lock = trains ? exclusive() : std::unique_lock<UseLock>();
  const std::shared_ptr<UseLock::ReadGuard> held = trains ? nullptr : read_guard();
  check_weight(weight);

  // A repeat must not see the rows that later calls have admitted.
  const bool has_gradient = at::GradMode::is_enabled() && weight.requires_grad();
  std::optional<Keys> signature =
      settings_.min_count > 1 && has_gradient ? signature_of(ids) : std::nullopt;
  const hash::KeyType type = index_.table().type();
  int64_t misses = 0;
  at::Tensor rows = repeats && signature ? pending_.rows_of(*signature) : at::Tensor();
  if (!rows.defined()) {
    rows = trains ? train(weight, ids, bags, mode.growing, request, misses) : find(ids);
  }
  if (request && !trains) {
    request->agree(rows);
  }
  if (has_gradient) {
    pending_.add(rows, repeats ? std::nullopt : std::move(signature));
  }
  at::Tensor out = pool_with_gradient(weight, rows, bags, mode.sparse, id_);
  if (!repeats) {
    lookups_ += count;
    trains ? misses_.add(misses) : misses_.add(rows);
  }
  if (!input && ids.shape.size() != 1) {
    at::DimVector shape(ids.shape.begin(), ids.shape.end());
    shape.push_back(settings_.width);
    out = out.view(shape);
  }
  return {out, index_.table().type() != type};
}

std::tuple<at::Tensor, at::Tensor> Core::evaluate(const at::Tensor& weight, const Keys& ids,
                                                  const Bags& bags) {
  const auto held = read_guard();
  check_weight(weight);
  const bool is_text = ids.text && hash::is_text_kind(index_.table().kind);
  const hash::Column column = hash::column_of(ids, is_text    ? index_.table().kind
                                                   : ids.text ? hash::kStrKind
                                                              : hash::kNumberKind);
  check_id_device(column, weight);
  const at::Tensor rows = find(column);
  lookups_ += rows.numel();
  misses_.add(rows);
  return {pool(weight, rows, bags).out, rows};
}

at::Tensor Core::erase(const at::Tensor& weight, const hash::Column& ids) {
  TORCH_CHECK(!compat::in_backward(), "erase: cannot move rows during a backward pass");
  check_id_device(ids, weight);
  const PlainTensors plain;
  const std::unique_lock lock = exclusive();
  check_weight(weight);
  Index::Erasure erasure(index_, ids);
  at::Tensor present = erasure.present().to(weight.device());
  if (const at::Tensor erased = erasure.erased(); erased.numel() > 0) {
    plan_change(
        weight,
        {.row_count = weight.size(0) - erased.numel(), .dropped = erased, .moved = erasure.moved()})
        ->commit();
  }
  erasure.commit();
  return present;
}

std::pair<Keys, hash::KeyType> Core::keys() {
  const auto held = read_guard();
  return {index_.keys().first, index_.table().type()};
}

hash::KeyType Core::key_type() {
  const auto held = read_guard();
  return index_.table().type();
}

int64_t Core::seed() {
  const auto held = read_guard();
  return seed_;
}

hash::Column Core::column_of(const Keys& ids) {
  const std::string kind = key_type().kind;
  if (ids.text) {
    return hash::column_of(ids, hash::is_text_kind(kind) ? kind : hash::kStrKind);
  }
  const bool is_time = hash::is_time_kind(kind) && ids.items.scalar_type() == at::kLong;
  return hash::column_of(ids.items.detach(), is_time ? kind : hash::kNumberKind);
}

std::map<std::string, int64_t> Core::stats(const at::Tensor& weight) {
  const auto held = read_guard();
  return {{"rows", index_.roster().rows()},
          {"nbytes", index_.nbytes() + (weight.numel() * weight.element_size())},
          {"lookups", lookups_},
          {"misses", misses_.total()},
          {"admitted", admitted_},
          {"evicted", evicted_}};
}

void Core::move_to(at::Device device) {
  const PlainTensors plain;
  const std::unique_lock lock = exclusive();
  index_.move_to(device);
}

Entries Core::save(const at::Tensor& weight, bool lends) {
  const c10::InferenceMode normal_tensors(false);
  // A hook in a backward pass would wait for that pass for ever.
  const bool records = lends && !compat::in_backward();
  const std::unique_lock lock = records ? exclusive() : std::unique_lock<UseLock>();
  const auto held = records ? nullptr : read_guard();
  const bool is_default =
      !settings_.seed && settings_.init_std == 1 && settings_.min_count == 1 && !settings_.max_rows;
  Entries entries =
      entries_of(weight, index_, lends && is_default ? std::nullopt : std::optional(seed_));
  if (records) {
    loans_.lend(weight, entries);
    has_loans_ = true;
  }
  return entries;
}

void Core::load(const at::Tensor& weight, const Entries& entries) {
  TORCH_CHECK(!compat::in_backward(), "cannot load an embedding during a backward pass");
  const std::scoped_lock lock(*lock_);
  load_locked(weight, entries);
}

void Core::load_locked(const at::Tensor& weight, const Entries& entries) {
  const c10::InferenceMode normal_tensors(false);
  const at::AutoGradMode no_gradient(false);
  Restored restored = restore(entries, settings_.width, limits(), weight.device());
  const at::Tensor& saved = entries.front().second;
  const int64_t old_count = index_.roster().rows();
  const at::Tensor old_rows = rows_in(index_, restored.index);
  const bool same_ids = old_rows.equal(at::arange(old_count));
  const bool same_shape = weight.sizes() == saved.sizes();
  const bool has_values = same_shape && (weight.is_same(saved) || same_memory(weight, saved));
  const bool in_place =
      has_values ||
      (same_shape && (same_ids || !compat::is_plain(weight) || weight.is_inference()));
  // Other ids get other memory, so that views, dicts and processes keep a consistent pair.
  const at::Tensor target = in_place ? weight : growable_empty(saved.sizes(), weight.options());
  std::optional<RowChange> change;
  if (!same_ids && weight.size(0) == old_count && !compat::is_wrapper(weight)) {
    change.emplace(weight, old_rows, pending_.rows());
  }
  if (!has_values) {
    const c10::InferenceMode like_target(target.is_inference());
    target.detach().copy_(saved);
  }
  if (!in_place) {
    compat::point_at(weight, target);
  }
  if (change) {
    change->commit();
  }
  index_ = std::move(restored.index);
  seed_ = restored.seed.value_or(seed_);
  loans_.loaded();
  if (!same_ids) {
    loans_.ids_changed();
    hooks_.reloaded(weight, old_rows, old_count);
  }
}

}  // namespace pinion::embedding
