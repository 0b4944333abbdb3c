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

bool Region::overlaps(const Region& other) const {
  return Part{start_, run_bytes_, dimensions_}.overlaps(
      {other.start_, other.run_bytes_, other.dimensions_});
}

uint64_t Region::fingerprint() const {
  return Part{start_, run_bytes_, dimensions_}.fingerprint();
}

}  // namespace pinion::races
