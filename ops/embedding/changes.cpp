#include "ops/embedding/changes.h"

#include <ATen/ops/empty.h>
#include <pinion/threads.hpp>

#include <algorithm>
#include <cstring>

#include "backend/embedding/cpu_parts.h"
#include "backend/files/header.h"
#include "backend/torch/threads.h"
#include "ops/embedding/vectors.h"

namespace pinion::embedding {

// A device's rows come to the host a part at a time.
HugeVector<uint64_t> hashes_of_rows(const at::Tensor& weight) {
  const uint64_t bytes = weight.size(1) * weight.itemsize();
  const int64_t count = weight.size(0);
  const auto step = static_cast<int64_t>(1 + ((uint64_t{16} << 20U) / bytes));
  HugeVector<uint64_t> hashes(count);
  for (int64_t first = 0; first < count; first += step) {
    const int64_t size = std::min(step, count - first);
    const at::Tensor part = weight.narrow(0, first, size).cpu().contiguous();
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
    }
  }
  hashes_.resize(std::min<uint64_t>(hashes_.size(), rows));
}

std::vector<int64_t> Changes::changed(std::span<const uint64_t> hashes) const {
  std::vector<int64_t> rows;
  for (size_t row = 0; row < hashes.size(); ++row) {
    if (row >= hashes_.size() || hashes_[row] != hashes[row]) {
      rows.push_back(static_cast<int64_t>(row));
    }
  }
  return rows;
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

void Changes::accept(HugeVector<uint64_t> hashes) noexcept {
  hashes_ = std::move(hashes);
  left_bytes_ = std::string();
  left_ends_ = std::vector<int64_t>();
  is_lost_ = false;
}

}  // namespace pinion::embedding
