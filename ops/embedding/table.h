// An embedding's table: its ids, and its rows with the other columns that follow them. Modules,
// optimizers and shards, in Python and C++, are thin users of it.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>
#include <pinion/keys.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "backend/runtime/internal_api.h"
#include "backend/runtime/use_lock.h"
#include "backend/torch/compat.h"
#include "ops/embedding/autograd.h"
#include "ops/embedding/changes.h"
#include "ops/embedding/deferred.h"
#include "ops/embedding/ids.h"
#include "ops/embedding/loans.h"
#include "ops/embedding/miss_counter.h"
#include "ops/embedding/preview.h"
#include "ops/embedding/recent_calls.h"
#include "ops/embedding/row_change.h"

namespace pinion::embedding {

struct Settings {
  int64_t width;
  std::optional<int64_t> seed;
  double init_std;
  int64_t min_count;
  std::optional<int64_t> max_rows;
  std::string eviction = "lru";  // or "lfu"

  [[nodiscard]] bool counts_uses() const { return max_rows && eviction == "lfu"; }
};

struct Hooks {
  // Called before ids come or go, except by loading, and may throw to refuse that. With
  // `reassigns`, some row loses its id.
  std::function<void(at::Tensor weight, bool reassigns)> check_change;
  // Called before other ids are loaded, and may throw too.
  std::function<void(at::Tensor weight)> check_load;
  // As for UseLock::lock().
  std::function<void()> while_waiting;
};

// One optimizer's columns of a table. They follow the rows for as long as this lives.
struct OptimizerState {
  std::vector<RowColumn> columns;
  int64_t writes = 0;              // of the columns, when they were last attached
  std::optional<Moment> attached;  // nothing if the optimizer is new, or has been loaded since
};

// What attach() takes a column that is new to the table for. It is from the optimizer's last step,
// or else from the last checkpoint that was loaded or saved.
enum class Arrival : uint8_t {
  kCurrent,    // it is of the present rows instead
  kWhole,      // it must have all rows of that moment
  kFirstRows,  // it may lack the last ones
  kUnsure,     // the model may be yet to be loaded, so it is attached only if training has begun
};

// Any member may be called from any thread, and beside a fork. One that throws has changed nothing.
class Table : public std::enable_shared_from_this<Table> {
 public:
  // The caller keeps `weight` alive, as that in turn may own the table. Without `entries`, the
  // weight is empty. Throws c10::ValueError for a setting out of range. A seed that is in neither
  // is drawn from PyTorch's generator.
  PINION_INTERNAL static std::shared_ptr<Table> create(const Settings& settings,
                                                       const at::Tensor& weight, const Hooks& hooks,
                                                       const std::optional<Entries>& entries);

  // Compiled graphs and autograd's nodes name a table by a handle.
  [[nodiscard]] const at::Tensor& handle() const { return handle_; }
  // Null if it no longer exists.
  static std::shared_ptr<Table> of(const at::Tensor& handle);

  [[nodiscard]] const Settings& settings() const { return settings_; }
  // For a shard, whose `max_rows` is that of all ranks together. It outlasts a load.
  PINION_INTERNAL void set_share(const Share& share);

  // Lookups are in lookups.h. This throws if one cannot take these ids, or this weight.
  void check_ids(const hash::Column& ids, const at::Tensor& weight) const;

  // Each id's row, or -1.
  PINION_INTERNAL at::Tensor find(hash::Column ids, const std::optional<hash::Column>& padding);
  // Admits the new ids at once. Of an id that repeats, the last row counts.
  PINION_INTERNAL void update(hash::Column ids, const at::Tensor& rows,
                              const std::optional<hash::Column>& padding);
  // Returns a mask of the ids that had a row.
  PINION_INTERNAL at::Tensor erase(const hash::Column& ids);
  // Erases the ids that so many last training calls did not use, and returns them.
  PINION_INTERNAL hash::Column expire(int64_t idle_calls);
  // Sets how later rows are drawn. With `redraws`, it draws the present ones again.
  PINION_INTERNAL void initialize(const Initializer& initializer, bool redraws = true);

  PINION_INTERNAL std::pair<Keys, hash::KeyType> keys();
  PINION_INTERNAL hash::KeyType key_type();
  PINION_INTERNAL uint64_t digest();
  PINION_INTERNAL Initializer initializer();
  PINION_INTERNAL std::map<std::string, int64_t> stats();
  // Keys from C++ have the table's own kind, where they can.
  hash::Column column_of(const Keys& ids);

  // An alias of the rows, which keeps them for their present ids; and the digest of those. If it is
  // `differentiable`, its gradient follows the ids as a lookup's does.
  PINION_INTERNAL std::pair<at::Tensor, uint64_t> rows(bool differentiable);
  // For a backward pass: rows of that moment as they are numbered now, and the number of rows. No
  // row changes before that pass ends.
  std::pair<at::Tensor, int64_t> follow_rows(const at::Tensor& rows, const Moment& since);
  // Runs `assign`, which gives the weight other memory for the same ids, on any device.
  PINION_INTERNAL void replace_rows(const std::function<void()>& assign);
  // An empty tensor that gets the rows once they have moved or passed to other ids.
  PINION_INTERNAL at::Tensor keep_rows();
  // How often others than Pinion's optimizers have written the weight.
  [[nodiscard]] int64_t foreign_writes() const {
    return compat::write_count(weight()) - own_writes_;
  }
  void mark_written();

  // Locks them all exclusively.
  static std::vector<std::unique_lock<UseLock>> lock_together(std::span<Table* const> tables);
  // What a publisher reads, for as long as it has that lock.
  struct Contents {
    const Index& index;
    at::Tensor weight;  // the parameter itself
  };
  // From now on, it keeps `changes` up to date, for as long as that lives.
  Contents watch(const std::shared_ptr<Changes>& changes);

  // The entries of a state_dict. Only `weight` is not a copy. Writing them in place loads them.
  PINION_INTERNAL Entries save();
  // The ids in separate entries.
  PINION_INTERNAL Entries fields();
  PINION_INTERNAL void load(const Entries& entries);
  // Takes the other's ids. Those that are new here come with their rows. Keeps no candidates.
  PINION_INTERNAL void follow(Table& other);
  PINION_INTERNAL void clear();

  // Makes these the optimizer's columns. New ones are first brought up to date, in place. Throws
  // c10::ValueError if one does not fit. The caller has a read guard.
  PINION_INTERNAL void attach(const std::shared_ptr<OptimizerState>& state,
                              std::vector<RowColumn> columns, Arrival arrival);
  // Optimizer state that is loaded from now on is taken to be of the present rows.
  PINION_INTERNAL void mark_checkpoint();
  [[nodiscard]] PINION_INTERNAL int64_t checkpoint_rows() const;

  DeferredGradients& deferred() { return deferred_; }
  // For a backward pass: whether it is to leave the weight's gradient in deferred().
  [[nodiscard]] bool defers() const;
  // Sums the deferred gradients into one, if there are many.
  void limit_deferred();
  // Adds them to the weight's `grad`. They are sparse if their modules are, or with `is_sparse`.
  PINION_INTERNAL void settle_gradient(bool is_sparse);
  // Them, for the present rows, dtype and device. The caller has a read guard.
  [[nodiscard]] std::vector<LookupGradient> followed(
      std::span<const DeferredGradient> gradients) const;

  // No row is added, moved or reassigned until this is released, except by this thread. A caller
  // that has guards of other tables must be `urgent`.
  PINION_INTERNAL std::shared_ptr<UseLock::ReadGuard> read_guard(bool urgent = false);

 private:
  friend class Lookups;

  // The ids and rows that one call admits. Nothing shows before commit().
  class Admitting {
   public:
    // The arguments are Ids::Admission's.
    Admitting(Table& table, const at::Tensor& weight, const hash::Column& ids, at::Tensor found,
              Ids::Admission::Admits admits, const Occurrences& occurrences);

    // The job has the rows of `admission`.
    [[nodiscard]] Preview preview(const PoolJob& job) const;
    [[nodiscard]] Stamp commit();

    Ids::Admission admission;

   private:
    Table& table_;
    const at::Tensor& weight_;
    const int64_t evicted_;
    const int64_t admitted_;
    at::Tensor old_rows_;
    std::optional<RowChange> change_;
  };

  Table(const Settings& settings, const at::Tensor& weight, Hooks hooks);

  [[nodiscard]] Limits limits() const {
    return {settings_.min_count, settings_.max_rows, settings_.counts_uses()};
  }
  [[nodiscard]] at::Tensor weight() const;
  [[nodiscard]] Saved saved() const { return {ids_.records(), seed_, initializer_}; }
  std::unique_lock<UseLock> exclusive();
  // Loads a state_dict of this table's that has been written in place. The caller has the lock.
  void settle_loans();
  void check_weight(const at::Tensor& weight) const;
  // The weight, its gradient and the optimizers' state.
  std::vector<RowColumn> columns(const at::Tensor& weight);
  void check_change(const at::Tensor& weight, bool reassigns) const;
  // Calls `use` with the sum of the deferred gradients, which are gone unless that throws.
  void with_deferred(const std::function<void(RowGradient sum, bool sparse)>& use);
  // The weight as it is, if an exported program may come to need that.
  [[nodiscard]] at::Tensor rows_to_keep(const at::Tensor& weight) const;
  void note_change(const at::Tensor& weight, bool reassigned, const at::Tensor& old_rows) noexcept;
  template <class Action>
  void tell_watchers(const Action& action) const {
    for (const std::weak_ptr<Changes>& each : watchers_) {
      if (const std::shared_ptr<Changes> changes = each.lock()) {
        action(*changes);
      }
    }
  }
  void take_ids_of(Table& other);
  void load_locked(const Entries& entries, bool keeps_own_rows);

  const Settings settings_;
  const Hooks hooks_;
  const compat::WeakTensor weight_;
  const std::shared_ptr<void> recycling_;
  int64_t id_ = 0;
  at::Tensor handle_;
  std::atomic<int64_t> lookups_ = 0;
  std::atomic<int64_t> own_writes_ = 0;
  MissCounter misses_;
  DeferredGradients deferred_;

  // fork_safe_mutex() guards these two among readers.
  std::vector<std::weak_ptr<OptimizerState>> states_;
  Moment checkpoint_{};

  const std::shared_ptr<UseLock> lock_ = std::make_shared<UseLock>();  // guards the members below
  int64_t seed_ = 0;
  Initializer initializer_;
  Ids ids_;
  Loans loans_;
  std::vector<compat::WeakTensor> kept_;
  std::vector<std::weak_ptr<Changes>> watchers_;
  RecentCalls recent_calls_;  // only with min_count or max_rows
  Moment last_trained_{};
  int64_t admitted_ = 0;
  int64_t evicted_ = 0;
};

// What a change allocates must stay trainable, whatever mode its call is in.
struct PlainTensors {
  c10::InferenceMode normal{false};
  at::AutoGradMode no_gradient{false};
  at::AutoDispatchBelowADInplaceOrView below_autograd;
};

}  // namespace pinion::embedding
