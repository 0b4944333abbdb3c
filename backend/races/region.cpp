#include "backend/races/region.h"

#include <algorithm>
#include <functional>
#include <string_view>

namespace pinion::races {

// A region, or one slice of its outermost dimensions.
struct Region::Part {
  intptr_t start;
  int64_t run_bytes;
  std::span<const Dimension> dimensions;

  [[nodiscard]] intptr_t end() const {
    intptr_t end = start + run_bytes;
    for (const auto& [stride, size] : dimensions) {
      end += stride * (size - 1);
    }
    return end;
  }

  [[nodiscard]] int64_t outer_stride() const {
    return dimensions.empty() ? 0 : dimensions.back().stride;
  }

  [[nodiscard]] Part slice(int64_t index) const {
    return {.start = start + (index * outer_stride()),
            .run_bytes = run_bytes,
            .dimensions = dimensions.first(dimensions.size() - 1)};
  }

  [[nodiscard]] bool overlaps(const Part& other) const {
    if (start >= other.end() || other.start >= end()) {
      return false;
    }
    if (other.outer_stride() > outer_stride()) {
      return other.overlaps(*this);
    }
    if (dimensions.empty()) {
      return true;
    }
    // Checks only the slices that intersect the address range of `other`.
    const int64_t first = std::max<int64_t>(0, (other.start - slice(0).end()) / outer_stride());
    const int64_t last =
        std::min<int64_t>(dimensions.back().size - 1, (other.end() - start) / outer_stride());
    for (int64_t index = first; index <= last; ++index) {
      if (slice(index).overlaps(other)) {
        return true;
      }
    }
    return false;
  }

  [[nodiscard]] uint64_t fingerprint() const {
    if (dimensions.empty()) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): it was a pointer.
      const std::string_view run(reinterpret_cast<const char*>(start), run_bytes);
      return std::hash<std::string_view>()(run);
    }
    uint64_t hash = 0;
    for (int64_t index = 0; index < dimensions.back().size; ++index) {
      hash = (hash * 0x9E3779B97F4A7C15) + slice(index).fingerprint();
    }
    return hash;
  }
};

Region::Region(const void* address, size_t bytes)
    : start_(reinterpret_cast<intptr_t>(address)), run_bytes_(static_cast<int64_t>(bytes)) {}

Region::Region(const void* address, size_t element_bytes, std::span<const int64_t> sizes,
               std::span<const int64_t> strides)
    : Region(address, element_bytes) {
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] > 1) {
      dimensions_.push_back({.stride = strides[i] * run_bytes_, .size = sizes[i]});
    }
  }
  std::ranges::sort(dimensions_);
  auto outer = dimensions_.begin();
  for (; outer != dimensions_.end() && outer->stride <= run_bytes_; ++outer) {
    run_bytes_ += outer->stride * (outer->size - 1);
  }
  dimensions_.erase(dimensions_.begin(), outer);
}

intptr_t Region::end() const {
  return Part{start_, run_bytes_, dimensions_}.end();
}

bool Region::overlaps(const Region& other, int64_t shift) const {
  return Part{start_, run_bytes_, dimensions_}.overlaps(
      {other.start_ + shift, other.run_bytes_, other.dimensions_});
}

uint64_t Region::fingerprint() const {
  return Part{start_, run_bytes_, dimensions_}.fingerprint();
}

Footprint::Footprint(Region row, std::vector<int64_t> offsets)
    : row_(std::move(row)), offsets_(std::move(offsets)) {
  const auto [lowest, highest] = std::ranges::minmax(offsets_);
  lowest_ = lowest;
  highest_ = highest;
}

bool Footprint::has_row_in(const Region& region, int64_t shift) const {
  if (!std::exchange(is_sorted_, true)) {
    std::ranges::sort(offsets_);
    offsets_.erase(std::ranges::unique(offsets_).begin(), offsets_.end());
  }
  return std::any_of(std::ranges::upper_bound(offsets_, region.start() + shift - row_.end()),
                     std::ranges::lower_bound(offsets_, region.end() + shift - row_.start()),
                     [&](int64_t offset) { return row_.overlaps(region, shift - offset); });
}

bool Footprint::overlaps(const Region& region) const {
  return offsets_.empty() ? row_.overlaps(region) : has_row_in(region, 0);
}

bool Footprint::overlaps(const Footprint& other) const {
  if (other.offsets_.empty()) {
    return overlaps(other.row_);
  }
  if (offsets_.size() < other.offsets_.size()) {
    return other.overlaps(*this);
  }
  return std::ranges::any_of(other.offsets_,
                             [&](int64_t offset) { return has_row_in(other.row_, offset); });
}

}  // namespace pinion::races
