#include "ops/embedding/candidates.h"

#include <ATen/ops/arange.h>

#include <vector>

#include "ops/embedding/vectors.h"

namespace pinion::embedding {

Candidates::Candidates(const Keys& keys, const at::Tensor& counts, const std::string& kind)
    : index_(keys, kind, at::kCPU),
      counts_(span_of(counts).begin(), span_of(counts).end()),
      size_(keys.count()) {}

int64_t Candidates::nbytes() const {
  return index_.nbytes() + static_cast<int64_t>(counts_.capacity() * sizeof(uint32_t));
}

std::pair<Keys, at::Tensor> Candidates::contents() const {
  std::vector<int64_t> places;
  std::vector<int64_t> counts;
  for (int64_t place = first_; place < index_.rows(); ++place) {
    if (counts_[place] > 0) {
      places.push_back(place);
      counts.push_back(counts_[place]);
    }
  }
  return {index_.keys(tensor_of(places)), tensor_of(counts)};
}

void Candidates::reserve(const Keys& added) {
  if (index_.fits(added, index_.rows() + added.count())) {
    return;
  }
  TORCH_CHECK_VALUE(size_ + added.count() <= kMaxRows / 2, "at most ", kMaxRows / 2,
                    " ids can wait for admission; set max_rows");
  const auto [keys, counts] = contents();
  Index index = Index::with_capacity(keys, index_.type().kind, at::kCPU, added, size_ / 3);
  HugeVector<uint32_t> packed;
  packed.reserve(index.capacity());
  packed.assign(span_of(counts).begin(), span_of(counts).end());
  index_ = std::move(index);
  counts_ = std::move(packed);
  first_ = 0;
}

void Candidates::replace(const at::Tensor& places, const Keys& added, const at::Tensor& counts,
                         int64_t limit) {
  std::vector<int64_t> gone;
  const auto forget = [&](int64_t place) {
    if (count_at(place) > 0) {
      gone.push_back(place);
      counts_[place] = 0;
      --size_;
    }
  };
  std::ranges::for_each(span_of(places), forget);
  while (size_ + added.count() > limit) {
    forget(first_++);
  }
  const at::Tensor removed = tensor_of(gone);
  const int64_t end = index_.rows() + added.count();
  index_.change({index_.keys(removed), removed}, {added, at::arange(index_.rows(), end)}, end);
  counts_.insert(counts_.end(), span_of(counts).begin(), span_of(counts).end());
  size_ += added.count();
}

}  // namespace pinion::embedding
