#include "ops/embedding/ids.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <numeric>
#include <ranges>

#include "backend/embedding/cpu_kernels.h"
#include "backend/torch/threads.h"
#include "ops/aten/rows.h"
#include "ops/embedding/vectors.h"
#include "ops/hash/build.h"
#include "ops/hash/owners.h"
#include "ops/hash/relabel.h"
#include "ops/hash/texts.h"

namespace pinion::embedding {
namespace {

uint64_t key_sum(const at::Tensor& words, const at::Tensor& rows) {
  const std::span own = span_of(words);
  return std::inner_product(own.begin(), own.end(), span_of(rows).begin(), uint64_t{0}, std::plus(),
                            [](uint64_t word, uint64_t row) { return mix64(word + mix64(~row)); });
}

uint64_t key_sum(const Index::Entries& entries, const std::string& kind) {
  return key_sum(words_of(entries.keys, kind), entries.rows);
}

// With other limits than they were saved with, the least recently seen may have no place.
Candidates candidates_of(const IdRecords& records, const Limits& limits) {
  const int64_t count = records.candidates.count();
  const int64_t places = limits.min_count > 1 ? limits.max_rows.value_or(kMaxRows) : 0;
  const at::Tensor kept = at::arange(std::max<int64_t>(count - places, 0), count);
  return {records.candidates.take(kept), records.candidate_counts.take(kept), records.kind};
}

const Keys& checked_keys(const IdRecords& records, int64_t max_rows) {
  TORCH_CHECK_VALUE(records.keys.count() <= max_rows, "its ", records.keys.count(),
                    " rows are more than max_rows=", max_rows);
  if (records.keys.text) {
    hash::require_distinct(records.keys);
  }
  return records.keys;
}

Usage usage_of(const IdRecords& records, const Limits& limits) {
  const int64_t rows = records.keys.count();
  const at::Tensor scores =
      records.scores.numel() == rows ? records.scores : at::zeros({rows}, at::kLong);
  return {span_of(scores), records.clock, limits.counts_uses};
}

}  // namespace

at::Tensor words_of(const Keys& keys, const std::string& kind) {
  constexpr uint64_t kTextSeed = 0x243F6A8885A308D3;
  return keys.text ? hash::text_words(keys, kTextSeed) : hash::value_words(keys.items, kind);
}

IdRecords IdRecords::of(const Keys& keys, const std::string& kind) {
  const at::Tensor none = at::arange(0);
  return {kind, keys, none, keys.take(none), none};
}

Ids::Ids(const IdRecords& records, const Limits& limits, at::Device device)
    : limits_(limits),
      index_(checked_keys(records, max_rows()), records.kind, device),
      candidates_(candidates_of(records, limits)),
      usage_(usage_of(records, limits)),
      history_(rows()),
      key_sum_(key_sum({records.keys, at::arange(rows())}, records.kind)) {
  TORCH_CHECK_VALUE(
      candidates_.size() == 0 || index_.find({records.candidates, {}}).lt(0).all().item<bool>(),
      "the ids that have a row and those that wait must be distinct");
}

int64_t Ids::nbytes() const {
  return index_.nbytes() + candidates_.nbytes() + history_.nbytes() +
         static_cast<int64_t>(usage_.nbytes());
}

uint64_t Ids::digest() const {
  uint64_t digest = mix64(~key_sum_);
  for (const char letter : rows() > 0 ? index_.type().category() : "") {
    digest = mix64(digest + letter);
  }
  return digest;
}

IdRecords Ids::records() const {
  const auto [candidates, counts] = candidates_.contents();
  return {index_.type().kind, index_.keys(), tensor_of(usage_.scores()),
          candidates,         counts,        usage_.clock()};
}

void Ids::forget_candidates() {
  const at::Tensor none = at::arange(0);
  candidates_ = Candidates(index_.keys(none), none, index_.type().kind);
}

void Ids::set_share(const Share& share) {
  share_ = {std::max(share.rows, rows()), share.candidates};
}

bool Ids::takes_any_type() const {
  return rows() == 0 && candidates_.size() == 0 && index_.type() == hash::KeyType();
}

hash::Query Ids::query_of(const hash::Column& ids) const {
  hash::Query query = hash::encode_query_as(ids, index_.type(), takes_any_type());
  if (ids.null.defined()) {
    const at::Tensor& like = query.valid.defined() ? query.valid : ids.null;
    query.valid = hash::both(query.valid, ids.null.logical_not().to(like.device()));
  }
  return query;
}

at::Tensor Ids::find(const hash::Column& ids) const {
  return index_.find(query_of(ids));
}

void Ids::move_to(at::Device device) {
  if (device != index_.device()) {
    index_ = Index(index_.keys(), index_.type().kind, device);
  }
}

at::Tensor Ids::succeed(const Ids& old) {
  const bool overlaps = old.rows() > 0 && index_.type().category() == old.index_.type().category();
  at::Tensor old_rows = overlaps
                            ? old.find(hash::column_of(index_.keys(), index_.type().kind)).cpu()
                            : at::full({rows()}, -1, at::kLong);
  history_ = old.history_.reordered(span_of(old_rows));
  set_share(old.share_);
  return old_rows;
}

Ids::Admission::Admission(Ids& ids, const hash::Column& column, at::Tensor found, Admits admits,
                          const Occurrences& occurrences)
    : rows(std::move(found)),
      misses(count_misses(span_of(rows))),
      row_count(ids.rows()),
      ids_(ids),
      step_(ids.usage_, span_of(rows), occurrences.counts, admits != Admits::kAll,
            torch_threads()) {
  if (misses == 0 || admits == Admits::kNone) {
    return;
  }
  const at::Tensor null = column.null.defined() ? column.null.cpu().contiguous() : at::Tensor();
  const bool* is_null = null.defined() ? null.const_data_ptr<bool>() : nullptr;
  missed = at::empty({misses + 1}, at::kLong);
  int64_t* next = span_of(missed).data();
  for (int64_t position = 0; const int64_t row : span_of(rows)) {
    *next = position++;
    next += static_cast<uint64_t>(row) >> 63U;
  }
  if (is_null != nullptr) {
    next = std::remove_if(span_of(missed).data(), next, [&](int64_t at) { return is_null[at]; });
  }
  if (const int64_t count = next - span_of(missed).data(); count > 0) {
    missed = missed.narrow(0, 0, count);
    plan(column, admits, occurrences);
  }
}

// If the ids need a wider type, this makes an index and candidates of that type.
Keys Ids::Admission::encode(const hash::Column& column) {
  const hash::KeyType type = ids_.index_.type();
  const auto [keys, wider] = hash::encode_beside(column, type, ids_.takes_any_type(), [&] {
    const IdRecords old = ids_.records();
    return hash::column_of(
        at::cat({as_bits(old.keys.items), as_bits(old.candidates.items)}).view(type.dtype),
        type.kind);
  });
  if (wider != type) {
    const auto widened = [&](const Keys& old) {
      return hash::encode_keys(
                 old.count() > 0 ? hash::column_of(old, type.kind) : hash::Column{.shape = {0}},
                 wider)
          .first;
    };
    const IdRecords old = ids_.records();
    index_.emplace(widened(old.keys), wider.kind, ids_.index_.device());
    candidates_.emplace(widened(old.candidates), old.candidate_counts, wider.kind);
  }
  return keys;
}

int64_t Ids::Admission::take_row() {
  if (row_count < ids_.max_rows()) {
    return row_count++;
  }
  const int64_t victim = ids_.limits_.max_rows ? step_.evict() : -1;
  TORCH_CHECK_VALUE(victim >= 0, "the ids of this call need more than ",
                    ids_.max_rows() == ids_.limits_.max_rows ? "max_rows=" : "", ids_.max_rows(),
                    " rows", ids_.share_.rows < kMaxRows ? " of this shard" : "",
                    ". Raise max_rows, or use smaller batches");
  return evictions.dropped.emplace_back(victim);
}

void Ids::Admission::plan(const hash::Column& column, Admits admits, const Occurrences& given) {
  const auto [distinct, numbers] = hash::relabel(encode(column).take(missed).to(at::kCPU));
  const std::span occurrences = span_of(numbers);
  const int64_t least = admits == Admits::kAll ? 1 : ids_.limits_.min_count;
  std::vector<int64_t> totals(distinct.count(), 1);
  const std::span positions = span_of(missed);
  // For each id, where the feature starts that brings it to `least`.
  std::vector<int64_t> admitted_from(given.feature_ends.size() > 1 ? totals.size() : 0);
  if (ids_.limits_.min_count > 1) {
    Candidates& candidates = candidates_ ? *candidates_ : ids_.candidates_;
    candidates.reserve(distinct);
    seen_places_ = candidates.find({distinct, {}});
    std::ranges::transform(span_of(seen_places_), totals.begin(),
                           [&](int64_t place) { return candidates.count_at(place); });
    for (size_t i = 0; i < occurrences.size(); ++i) {
      int64_t& total = totals[occurrences[i]];
      if (!admitted_from.empty() && total < least) {
        const auto end = std::ranges::upper_bound(given.feature_ends, positions[i]);
        admitted_from[occurrences[i]] = end == given.feature_ends.begin() ? 0 : end[-1];
      }
      total += given.counts.empty() ? 1 : given.counts[positions[i]];
    }
  }
  std::vector<int64_t> new_rows(totals.size());
  std::ranges::transform(totals, new_rows.begin(),
                         [&](int64_t total) { return total >= least ? take_row() : -1; });
  for (size_t i = 0; i < occurrences.size(); ++i) {
    const int64_t row = new_rows[occurrences[i]];
    if (row >= 0 && !admitted_from.empty() && positions[i] < admitted_from[occurrences[i]]) {
      too_early.emplace_back(positions[i], row);
    } else if (row >= 0) {
      span_of(rows)[positions[i]] = row;
      --misses;
    }
  }
  admitted_ = {distinct, tensor_of(new_rows)};
  if (seen_places_.defined()) {
    std::vector<int64_t> left;  // the most recently seen first
    for (const int64_t id : std::views::reverse(occurrences)) {
      if (new_rows[id] == -1 && std::ssize(left) < ids_.max_candidates()) {
        new_rows[id] = -2;
        left.push_back(id);
      }
    }
    const at::Tensor order = tensor_of(left).flip(0);
    left_waiting_ = distinct.take(order);
    left_counts_ = tensor_of(totals).take(order);
    const at::Tensor chosen = admitted_->rows.ge(0).nonzero().view(-1);
    admitted_ = {distinct.take(chosen), admitted_->rows.take(chosen)};
  }
  const Index& index = index_ ? *index_ : ids_.index_;
  words = words_of(admitted_->keys, index.type().kind);
  const at::Tensor victims = tensor_of(evictions.dropped);
  evicted_ = {index.keys(victims), victims};
  key_sum_change_ = key_sum(words, admitted_->rows) - key_sum(*evicted_, index.type().kind);
  // It doubles while it grows. A full one has a quarter to spare, which keeps both the cost of
  // rebuilding for each new id and the memory for each row small.
  const int64_t slots = 2 * index.rows() < ids_.max_rows()
                            ? 2 * index.rows()
                            : ids_.max_rows() + (ids_.max_rows() / 4);
  if (!index.fits(admitted_->keys, row_count) && !index.can_rebuild(row_count, slots)) {
    index_ = index.changed(*admitted_, row_count, std::max<int64_t>(slots - row_count, 0),
                           ids_.max_rows());
    evicted_.reset();
  }
  ids_.history_.reserve(row_count, ids_.max_rows());
  ids_.usage_.reserve(row_count, ids_.max_rows());
}

Stamp Ids::Admission::commit(const std::function<void()>& change_rows) {
  if (admitted_) {
    if (evicted_) {
      (index_ ? *index_ : ids_.index_).change(*evicted_, *admitted_, row_count);
    }
    if (index_) {
      ids_.index_ = *std::move(index_);
    }
    if (candidates_) {
      ids_.candidates_ = *std::move(candidates_);
    }
    ids_.key_sum_ += key_sum_change_;
    ids_.history_.admit(evictions.dropped, row_count);
    change_rows();
  }
  const Stamp stamp = step_.commit(row_count, ids_.max_rows());
  if (seen_places_.defined()) {
    ids_.candidates_.replace(seen_places_, left_waiting_, left_counts_, ids_.max_candidates());
  }
  return stamp;
}

Ids::Erasure::Erasure(Ids& ids, const hash::Column& column) : ids_(ids) {
  const hash::Query query = ids.query_of(column);
  const at::Tensor rows = ids.index_.find(query).cpu();
  candidate_places_ = ids.candidates_.find(query);
  present = rows.ge(0).view(column.shape);
  std::vector<int64_t>& erased = moves.dropped;
  std::ranges::remove_copy(span_of(rows), std::back_inserter(erased), -1);
  std::ranges::sort(erased);
  erased.erase(std::ranges::unique(erased).begin(), erased.end());
  for (int64_t row = ids.rows() - std::ssize(erased); row < ids.rows(); ++row) {
    if (!std::ranges::binary_search(erased, row)) {
      moves.moved.push_back(row);
    }
  }
}

void Ids::Erasure::commit(const std::function<void()>& change_rows) {
  Index& index = ids_.index_;
  const std::string kind = index.type().kind;
  const at::Tensor erased = tensor_of(moves.dropped);
  const at::Tensor moved = tensor_of(moves.moved);
  if (const int64_t count = index.rows() - erased.numel(); erased.numel() > 0) {
    const at::Tensor vacated = at::cat({erased, moved});
    const Index::Entries removed{index.keys(vacated), vacated};
    const Index::Entries added{index.keys(moved), erased.narrow(0, 0, moved.numel())};
    const uint64_t change = key_sum(added, kind) - key_sum(removed, kind);
    if (index.fits(added.keys, count) && count >= index.capacity() / 4) {
      index.change(removed, added, count);
    } else {
      index = index.changed(added, count, count / 4, ids_.max_rows());
    }
    ids_.key_sum_ += change;
    ids_.usage_.compact(moves.dropped, moves.moved, count);
    change_rows();
    ids_.history_.erase(moves, count);
  }
  const at::Tensor none = at::arange(0);
  ids_.candidates_.replace(candidate_places_, index.keys(none), none, ids_.max_candidates());
}

}  // namespace pinion::embedding
