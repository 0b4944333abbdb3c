#include "ops/embedding/history.h"

#include <c10/util/flat_hash_map.h>

#include <ranges>

#include "backend/embedding/usage.h"
#include "ops/embedding/vectors.h"

namespace pinion::embedding {

void Moves::apply(const at::Tensor& rows) const {
  ska::flat_hash_map<int64_t, int64_t> places(dropped.size() + moved.size());
  for (const int64_t row : dropped) {
    places[row] = -1;
  }
  for (size_t i = 0; i < moved.size(); ++i) {
    places[moved[i]] = dropped[i];
  }
  for (int64_t& row : span_of(rows)) {
    const auto found = places.find(row);
    row = found != places.end() ? found->second : row;
  }
}

History::History(int64_t rows) {
  reserve(rows, rows);
  admit({}, rows);
}

at::Tensor History::follow(const at::Tensor& rows, const Moment& since) const {
  if (has_only_grown(since)) {
    return rows;
  }
  TORCH_CHECK(since.moves >= first_move_,
              "this gradient or optimizer state is from before so many of the embedding's rows "
              "were moved, by erase() or by loading, that they can no longer be followed");
  at::Tensor own = rows.to(at::kCPU, at::kLong, false, true);
  for (const Moves& moves : std::views::drop(moves_, since.moves - first_move_)) {
    moves.apply(own);
  }
  for (int64_t& row : span_of(own)) {
    row = row >= 0 && row < std::ssize(serials_) && serials_[row] < since.admissions ? row : -1;
  }
  return own;
}

void History::reserve(int64_t rows, int64_t max_rows) {
  reserve_rows(serials_, rows, max_rows);
}

void History::admit(std::span<const int64_t> reused, int64_t rows) noexcept {
  while (std::ssize(serials_) < rows) {
    serials_.push_back(admissions_++);
  }
  for (const int64_t row : reused) {
    serials_[row] = last_reuse_ = admissions_++;
  }
}

// The log holds as many moves as there are rows, so that it never needs more memory than the ids.
void History::log(Moves moves) {
  constexpr int64_t kLeastLogged = 65536;
  moves.dropped.resize(moves.moved.size());  // the other rows are gone, or have a newer number
  moves.dropped.shrink_to_fit();
  logged_rows_ += 1 + std::ssize(moves_.emplace_back(std::move(moves)).moved);
  while (moves_.size() > 1 && logged_rows_ > std::max(std::ssize(serials_), kLeastLogged)) {
    logged_rows_ -= 1 + std::ssize(moves_.front().moved);
    moves_.pop_front();
    ++first_move_;
  }
}

void History::erase(Moves moves, int64_t rows) {
  compact_rows(serials_, moves.dropped, moves.moved, rows);
  log(std::move(moves));
}

History History::reordered(std::span<const int64_t> old_rows) const {
  History result = *this;
  result.serials_ = HugeVector<int64_t>(old_rows.size());
  Moves moves;
  for (int64_t row = 0; const int64_t old : old_rows) {
    result.serials_[row] = old < 0 ? result.admissions_++ : serials_[old];
    if (old >= 0 && old != row) {
      moves.dropped.push_back(row);
      moves.moved.push_back(old);
    }
    ++row;
  }
  result.log(std::move(moves));
  return result;
}

}  // namespace pinion::embedding
