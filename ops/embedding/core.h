// The core of an embedding. The Python modules and the C++ ones wrap it, and own the weight.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>
#include <pinion/keys.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "backend/runtime/internal_api.h"
#include "backend/runtime/use_lock.h"
#include "ops/embedding/bags.h"
#include "ops/embedding/index.h"
#include "ops/embedding/loans.h"
#include "ops/embedding/miss_counter.h"
#include "ops/embedding/pooling.h"
#include "ops/embedding/row_change.h"

namespace pinion::embedding {

struct Settings {
  int64_t width;
  std::optional<int64_t> seed;
  double init_std;
  int64_t min_count;
  std::optional<int64_t> max_rows;
};

struct Mode {
  bool training;
  bool growing;
  bool sparse;
};

// How the core reaches the optimizers. Both run with the lock held.
struct Hooks {
  // Called before the weight gets `rows` rows, and may throw to refuse that. With `reassigns`, some
  // row loses its id. Returns the weight and then the state that follows it.
  std::function<std::vector<Follower>(at::Tensor weight, int64_t rows, bool reassigns)> prepare;
  // Called after other ids were loaded. `old_rows` is as for reordered().
  std::function<void(at::Tensor weight, at::Tensor old_rows, int64_t old_count)> reloaded;
};

// What a shard's lookup for other ranks adds to a call.
struct ShardCall {
  std::optional<at::Tensor> occurrences;  // of each id, on the CPU; 1 by default
  // Gets the rows once all that may fail is done, and before any change. It may throw.
  std::function<void(at::Tensor rows)> agree;
};

// Any member may be called from any thread, and beside a fork. One that throws has changed nothing.
class Core {
 public:
  // Throws c10::ValueError for a setting out of range. Without a seed in the settings, it takes
  // `saved_seed`, or else draws one from PyTorch's generator.
  PINION_INTERNAL static std::shared_ptr<Core> create(const Settings& settings, at::Device device,
                                                      const Hooks& hooks,
                                                      std::optional<int64_t> saved_seed);

  // Compiled graphs and autograd's nodes name a core by its id, which the handle holds.
  [[nodiscard]] PINION_INTERNAL at::Tensor handle() const;
  // Null if it no longer exists.
  static std::shared_ptr<Core> with_id(int64_t id);

  // Returns a row for each id, or for each bag; and whether the type of the keys has changed.
  PINION_INTERNAL std::pair<at::Tensor, bool> forward(
      const at::Tensor& weight, const hash::Column& ids, const std::optional<BagInput>& input,
      Mode mode, const std::optional<ShardCall>& request = std::nullopt);
  // For compiled graphs. Returns pool()'s result, without a gradient, and the rows.
  std::tuple<at::Tensor, at::Tensor> evaluate(const at::Tensor& weight, const Keys& ids,
                                              const Bags& bags);
  // Returns a mask of the ids that had a row.
  PINION_INTERNAL at::Tensor erase(const at::Tensor& weight, const hash::Column& ids);

  PINION_INTERNAL std::pair<Keys, hash::KeyType> keys();
  PINION_INTERNAL hash::KeyType key_type();
  PINION_INTERNAL int64_t seed();
  // Keys from C++ have the embedding's own kind, where they can.
  hash::Column column_of(const Keys& ids);
  PINION_INTERNAL std::map<std::string, int64_t> stats(const at::Tensor& weight);
  PINION_INTERNAL void move_to(at::Device device);

  // With `lends`, they are a state_dict's. Then there are only four if the settings are the
  // defaults, and writing all of them loads them.
  PINION_INTERNAL Entries save(const at::Tensor& weight, bool lends);
  PINION_INTERNAL void load(const at::Tensor& weight, const Entries& entries);

  // No row is added, moved or reassigned until this is released, except by this thread.
  PINION_INTERNAL std::shared_ptr<UseLock::ReadGuard> read_guard();

 private:
  Core(const Settings& settings, at::Device device, Hooks hooks, std::optional<int64_t> seed);

  [[nodiscard]] Limits limits() const { return {settings_.min_count, settings_.max_rows}; }
  std::unique_lock<UseLock> exclusive();
  void settle();
  void check_weight(const at::Tensor& weight) const;
  at::Tensor find(const hash::Column& ids);
  at::Tensor train(const at::Tensor& weight, const hash::Column& ids, const Bags& bags,
                   bool growing, const std::optional<ShardCall>& request, int64_t& misses);
  std::unique_ptr<RowChange> plan_change(const at::Tensor& weight, const RowEdit& edit);
  void load_locked(const at::Tensor& weight, const Entries& entries);

  const Settings settings_;
  const Hooks hooks_;
  const std::shared_ptr<void> recycling_;
  int64_t id_ = 0;
  PendingRows pending_;
  std::atomic<int64_t> lookups_ = 0;
  MissCounter misses_;
  std::atomic<bool> has_loans_ = false;

  const std::shared_ptr<UseLock> lock_ = std::make_shared<UseLock>();  // guards the members below
  int64_t seed_;
  Index index_;
  Loans loans_;
  int64_t admitted_ = 0;
  int64_t evicted_ = 0;
};

}  // namespace pinion::embedding
