// Tells what has become of the rows since an earlier moment, without knowing who will ask.
//
// Each admission has a serial number, which moves with its row. So a row has changed hands if its
// number is newer than the moment. Rows that have moved are in a log of bounded length.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "allocator/pages.h"

namespace pinion::embedding {

struct Moment {
  int64_t admissions;
  int64_t moves;
  int64_t rows;
};

// The rows `dropped` lose their ids, and then row moved[i] goes to dropped[i].
struct Moves {
  std::vector<int64_t> dropped;
  std::vector<int64_t> moved;

  // Renumbers a vector on the CPU in place. A row that is dropped becomes -1.
  void apply(const at::Tensor& rows) const;
};

class History {
 public:
  explicit History(int64_t rows);

  [[nodiscard]] Moment now() const {
    return {admissions_, first_move_ + std::ssize(moves_), std::ssize(serials_)};
  }
  [[nodiscard]] int64_t nbytes() const {
    return static_cast<int64_t>(serials_.capacity() * sizeof(int64_t));
  }
  [[nodiscard]] int64_t serial(int64_t row) const { return serials_[row]; }
  // Whether no row of that moment has moved or changed hands.
  [[nodiscard]] bool has_only_grown(const Moment& since) const {
    return last_reuse_ < since.admissions && since.moves == now().moves;
  }
  // Where these rows of that moment are now; -1 if their id has left. Throws if it is too long ago.
  [[nodiscard]] at::Tensor follow(const at::Tensor& rows, const Moment& since) const;

  void reserve(int64_t rows, int64_t max_rows);
  // The rows up to that number, which must have been reserved, and the `reused` ones are new.
  void admit(std::span<const int64_t> reused, int64_t rows) noexcept;
  void erase(Moves moves, int64_t rows);
  // Row i is now what the row old_rows[i] was, or is new if that is -1.
  [[nodiscard]] History reordered(std::span<const int64_t> old_rows) const;

 private:
  void log(Moves moves);

  HugeVector<int64_t> serials_;
  int64_t admissions_ = 0;
  int64_t last_reuse_ = -1;  // a serial number
  std::deque<Moves> moves_;
  int64_t first_move_ = 0;
  int64_t logged_rows_ = 0;
};

}  // namespace pinion::embedding
