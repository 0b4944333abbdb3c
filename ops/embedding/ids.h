// An embedding's ids: which has which row, which wait for one, and which row is evicted next.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "backend/embedding/usage.h"
#include "ops/embedding/candidates.h"
#include "ops/embedding/history.h"
#include "ops/embedding/index.h"

namespace pinion::embedding {

struct Limits {
  int64_t min_count = 1;
  std::optional<int64_t> max_rows;
  bool counts_uses = false;  // for eviction
};

// How much of `max_rows` one rank's shard may fill.
struct Share {
  int64_t rows = kMaxRows;
  int64_t candidates = kMaxRows;
};

// For a call that stands for several ranks and features.
struct Occurrences {
  std::vector<int64_t> counts;  // that each id stands for; empty if all are 1
  // Where each feature's ids end. One gets no row for an id that only a later one admits.
  std::vector<int64_t> feature_ends;
};

// All of it is on the CPU.
struct IdRecords {
  std::string kind;
  Keys keys;          // by row
  at::Tensor scores;  // as in usage.h; empty if they are unknown
  Keys candidates;    // the least recently seen first
  at::Tensor candidate_counts;
  Clock clock{};

  static IdRecords of(const Keys& keys, const std::string& kind);
};

// A word for each key that depends only on its value. New rows and saved checksums depend on it.
at::Tensor words_of(const Keys& keys, const std::string& kind);

// No two threads may use it at once, unless both only call const members.
class Ids {
 public:
  // Throws c10::ValueError for duplicates, or for more than `max_rows`. `device` is the weight's.
  Ids(const IdRecords& records, const Limits& limits, at::Device device);

  [[nodiscard]] const Index& index() const { return index_; }
  [[nodiscard]] const History& history() const { return history_; }
  [[nodiscard]] const Usage& usage() const { return usage_; }
  [[nodiscard]] int64_t rows() const { return index_.rows(); }
  [[nodiscard]] int64_t nbytes() const;
  [[nodiscard]] bool has_candidates() const { return candidates_.size() > 0; }
  // Two tables have the same digest if they have the same ids in the same rows.
  [[nodiscard]] uint64_t digest() const;
  // Number keys are not copied.
  [[nodiscard]] IdRecords records() const;

  [[nodiscard]] hash::Query query_of(const hash::Column& ids) const;
  // A vector of rows, with -1 for a null or an id that has none. It is on the CPU or the device.
  [[nodiscard]] at::Tensor find(const hash::Column& ids) const;
  void move_to(at::Device device);
  void forget_candidates();
  // It never goes below the present rows.
  void set_share(const Share& share);
  // Continues the history of the ids that these replace. Returns each row's old row, or -1.
  at::Tensor succeed(const Ids& old);

  // Plans one training call. Nothing shows before commit().
  class Admission {
   public:
    enum class Admits : uint8_t { kNone, kByCount, kAll };

    // Throws c10::ValueError if the call needs too many rows. `found` is find()'s result, on the
    // CPU, and is changed in place. `occurrences` must outlive it. kAll is for update().
    Admission(Ids& ids, const hash::Column& column, at::Tensor found, Admits admits,
              const Occurrences& occurrences);

    [[nodiscard]] bool changes() const { return admitted_ || ids_.limits_.max_rows; }

    // Calls `change_rows`, which must not throw, unless it throws before any id has changed. The
    // result is the usage's, and must be applied while this lives.
    [[nodiscard]] Stamp commit(const std::function<void()>& change_rows);

    // As find() will give them afterwards, but for the positions in `too_early`.
    at::Tensor rows;
    std::vector<std::pair<int64_t, int64_t>> too_early;  // positions, and their ids' rows
    at::Tensor missed;  // the positions that had no row; undefined if it admits none
    int64_t misses;
    int64_t row_count;  // afterwards
    Moves evictions;
    // Stand for the values of the ids in the added rows, and then of those in the evicted ones.
    at::Tensor words;

   private:
    void plan(const hash::Column& column, Admits admits, const Occurrences& given);
    Keys encode(const hash::Column& column);
    [[nodiscard]] int64_t take_row();

    Ids& ids_;
    Usage::Step step_;
    std::optional<Index> index_;  // these two replace the present ones, if they are set
    std::optional<Candidates> candidates_;
    std::optional<Index::Entries> admitted_;
    std::optional<Index::Entries> evicted_;  // unset if `index_` has the change already
    uint64_t key_sum_change_ = 0;
    at::Tensor seen_places_;  // among the candidates; undefined if those do not change
    Keys left_waiting_{at::Tensor()};
    at::Tensor left_counts_;
  };

  class Erasure {
   public:
    Erasure(Ids& ids, const hash::Column& column);

    // It calls `change_rows` as an admission does.
    void commit(const std::function<void()>& change_rows);

    at::Tensor present;
    Moves moves;  // the last rows that stay fill the gaps

   private:
    Ids& ids_;
    at::Tensor candidate_places_;
  };

 private:
  [[nodiscard]] bool takes_any_type() const;
  [[nodiscard]] int64_t max_rows() const {
    return std::min(limits_.max_rows.value_or(kMaxRows), share_.rows);
  }
  [[nodiscard]] int64_t max_candidates() const {
    return std::min(limits_.max_rows.value_or(kMaxRows), share_.candidates);
  }

  Limits limits_;
  Share share_;
  Index index_;
  Candidates candidates_;
  Usage usage_;
  History history_;
  uint64_t key_sum_;  // of a hash of each row and its key
};

}  // namespace pinion::embedding
