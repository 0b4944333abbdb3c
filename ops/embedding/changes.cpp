#include "ops/embedding/changes.h"

#include <ATen/ops/empty.h>
#include <pinion/threads.hpp>

#include <algorithm>
#include <cstring>

#include "backend/embedding/cpu_parts.h"
#include "backend/embedding/usage.h"
#include "backend/files/header.h"
#include "backend/torch/threads.h"
#include "ops/embedding/kernels.h"
#include "ops/embedding/vectors.h"

namespace pinion::embedding {
namespace {

// Of the chosen rows, or of all. A device's rows come to the host a part at a time.
HugeVector<uint64_t> hashes_of_rows(const at::Tensor& weight, const std::vector<int64_t>* chosen) {
  const uint64_t bytes = weight.size(1) * weight.itemsize();
  const int64_t count = chosen != nullptr ? std::ssize(*chosen) : weight.size(0);
  const auto step = static_cast<int64_t>(1 + ((uint64_t{16} << 20U) / bytes));
  HugeVector<uint64_t> hashes(count);
  for (int64_t first = 0; first < count; first += step) {
    const int64_t size = std::min(step, count - first);
    const at::Tensor rows =
        chosen != nullptr ? read_rows(weight, tensor_of(std::span(*chosen).subspan(first, size)))
                          : weight.narrow(0, first, size);
    const at::Tensor part = rows.cpu().contiguous();
    const auto* data = static_cast<const char*>(part.const_data_ptr());
    Partition(torch_threads(), size, grain_for(weight.size(1)))
        .run([&](int32_t, uint64_t begin, uint64_t end) {
          for (uint64_t i = begin; i < end; ++i) {
            hashes[first + i] = safetensors::checksum({data + (i * bytes), bytes}) | 1U;
          }
        });
  }
  return hashes;
}

}  // namespace

void Changes::mark(std::span<const int64_t> rows) noexcept {
  const std::span marks(marks_);
  for (const uint64_t row : rows) {
    if (row < marks.size()) {
      std::atomic_ref(marks[row]).store(1, std::memory_order_relaxed);
    }
  }
}

void Changes::note_leaving(const Index& index, std::span<const int64_t> rows) {
  std::vector<int64_t> published;
  std::ranges::copy_if(rows, std::back_inserter(published), [&](uint64_t row) {
    return !is_lost_ && row < hashes_.size() && hashes_[row] != 0;
  });
  if (published.empty()) {
    return;
  }
  const Keys keys = index.keys(tensor_of(published));
  const at::Tensor bytes = keys.text.value_or(keys.items);
  const int64_t start = std::ssize(left_bytes_);
  if (const size_t count = left_ends_.size() + published.size(); count > left_ends_.capacity()) {
    left_ends_.reserve(2 * count);  // so that neither changes unless both do
  }
  left_bytes_.append(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
  for (int64_t i = 0; i < keys.count(); ++i) {
    left_ends_.push_back(start + (keys.text ? span_of(keys.items)[i] : 0));
  }
}

void Changes::follow(const Moves& moves, int64_t rows) noexcept {
  for (size_t i = 0; i < moves.dropped.size(); ++i) {
    if (const uint64_t row = moves.dropped[i]; row < hashes_.size()) {
      const uint64_t from = i < moves.moved.size() ? moves.moved[i] : UINT64_MAX;
      hashes_[row] = from < hashes_.size() ? hashes_[from] : 0;
      marks_[row] = from < hashes_.size() ? marks_[from] : 1;
    }
  }
  hashes_.resize(std::min<uint64_t>(hashes_.size(), rows));
  marks_.resize(hashes_.size());
}

// A C++ extension can write to the weight and leave no trace. So the unmarked rows are compared
// too, a part each time.
bool Changes::finds_hidden_write(const at::Tensor& weight) {
  constexpr int64_t kParts = 127;
  std::vector<int64_t> rows;
  for (int64_t row = audits_++ % kParts; row < std::ssize(marks_); row += kParts) {
    marks_[row] == 0 ? rows.push_back(row) : void();
  }
  return !std::ranges::equal(hashes_of_rows(weight, &rows), rows, {}, {},
                             [&](int64_t row) { return hashes_[row]; });
}

Changes::Found Changes::find(const at::Tensor& weight, const WriteStamp& stamp, bool is_all) {
  const int64_t rows = weight.size(0);
  reserve_rows(marks_, rows, kMaxRows);
  Found found{.rows = {}, .hashes = {}, .is_all = is_all, .stamp = stamp};
  if (is_all) {
    found.hashes = hashes_of_rows(weight, nullptr);
    return found;
  }
  reserve_rows(hashes_, rows, kMaxRows);
  const bool is_suspect = is_unsure_ || stamp.may_differ_from(stamp_);
  has_hidden_writer_ = has_hidden_writer_ || (!is_suspect && finds_hidden_write(weight));
  const bool reads_all = is_suspect || has_hidden_writer_;
  std::vector<int64_t> marked;
  for (int64_t row = 0; !reads_all && row < rows; ++row) {
    row >= std::ssize(marks_) || marks_[row] != 0 ? marked.push_back(row) : void();
  }
  const HugeVector<uint64_t> hashes = hashes_of_rows(weight, reads_all ? nullptr : &marked);
  for (size_t i = 0; i < hashes.size(); ++i) {
    const int64_t row = reads_all ? static_cast<int64_t>(i) : marked[i];
    if (row >= std::ssize(hashes_) || hashes_[row] != hashes[i]) {
      found.rows.push_back(row);
      found.hashes.push_back(hashes[i]);
    }
  }
  return found;
}

Keys Changes::removed(const Index& index) const {
  const hash::KeyType type = index.type();
  const bool is_text = hash::is_text_kind(type.kind);
  const at::Tensor bytes = at::empty({is_text ? std::ssize(left_bytes_) : std::ssize(left_ends_)},
                                     is_text ? at::kByte : type.dtype);
  left_bytes_.copy(static_cast<char*>(bytes.mutable_data_ptr()), bytes.nbytes());
  const Keys left = is_text ? Keys(tensor_of(left_ends_), bytes) : Keys(bytes);
  return left.count() == 0 ? left
                           : left.take(index.find({left, {}}).cpu().lt(0).nonzero().view(-1));
}

void Changes::accept(Found found, int64_t rows) noexcept {
  if (found.is_all) {
    hashes_ = std::move(found.hashes);
  }
  hashes_.resize(rows);
  for (size_t i = 0; i < found.rows.size(); ++i) {
    hashes_[found.rows[i]] = found.hashes[i];
  }
  marks_.assign(rows, 0);
  left_bytes_ = std::string();
  left_ends_ = std::vector<int64_t>();
  stamp_ = found.stamp;
  is_unsure_ = is_lost_ = false;
}

}  // namespace pinion::embedding
