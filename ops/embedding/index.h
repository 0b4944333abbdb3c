// An embedding's ids: a table from keys to entries, and the roster from entries to rows.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backend/embedding/roster.h"
#include "ops/hash/columns.h"
#include "ops/hash/table.h"

namespace pinion::embedding {

std::span<int64_t> span_of(const at::Tensor& vector);

// A CPU tensor on the numbers' memory.
at::Tensor borrowed(std::vector<int64_t>& numbers);

class Index {
 public:
  // `keys` are those of the roster's entries. `device` is the weight's.
  Index(const Keys& keys, const std::string& kind, Roster roster, at::Device device);

  [[nodiscard]] const hash::TypedTable& table() const { return table_; }
  [[nodiscard]] const Roster& roster() const { return roster_; }
  [[nodiscard]] int64_t nbytes() const;

  // A vector of rows, with -1 for an id that has none. It is on the CPU or on the table's device.
  [[nodiscard]] at::Tensor find(const hash::Query& query) const;
  // The keys of the rows in order, and those that wait. Strings are on the CPU.
  [[nodiscard]] std::pair<Keys, Keys> keys() const;

  void move_to(at::Device device);

  // Plans one training call. Nothing shows before commit().
  class Admission {
   public:
    // Throws c10::ValueError if the call needs too many rows. `counts` has the occurrences that
    // each id stands for.
    Admission(Index& index, const hash::Column& ids, bool growing,
              const std::optional<at::Tensor>& counts);

    // As find() will give them afterwards.
    [[nodiscard]] const at::Tensor& rows() const { return rows_; }
    [[nodiscard]] int64_t misses() const { return misses_; }
    [[nodiscard]] int64_t appended() const { return call_.appended(); }
    [[nodiscard]] at::Tensor evicted() { return borrowed(call_.evicted()); }
    // What the first values of the appended rows, and then of the evicted ones, depend on.
    [[nodiscard]] at::Tensor admitted_words();

    // If this throws, nothing has changed.
    void commit();

   private:
    [[nodiscard]] at::Tensor missed_positions(const hash::Column& ids) const;

    Index& index_;
    at::Tensor rows_;
    at::Tensor host_rows_;
    int64_t misses_ = 0;
    hash::TypedTable table_;  // the index's, or a copy of a wider type
    Keys distinct_{
        at::Tensor()};    // the ids without a row; undefined if none is admitted or counted
    at::Tensor entries_;  // of those
    Roster::Call call_;
  };

  class Erasure {
   public:
    Erasure(Index& index, const hash::Column& ids);

    [[nodiscard]] const at::Tensor& present() const { return present_; }
    [[nodiscard]] at::Tensor erased() { return borrowed(plan_.erased); }
    [[nodiscard]] at::Tensor moved() { return borrowed(plan_.moved); }

    void commit() noexcept { index_.roster_.erase(span_of(entries_), plan_); }

   private:
    Index& index_;
    at::Tensor entries_;
    at::Tensor present_;
    Roster::Erasure plan_;
  };

 private:
  [[nodiscard]] at::Tensor entries_of(const hash::Query& query) const;
  [[nodiscard]] at::Tensor live_entries() const;
  // Returns whether it had to rebuild the table.
  bool make_room(const Keys& added);

  hash::TypedTable table_;
  Roster roster_;
};

}  // namespace pinion::embedding
