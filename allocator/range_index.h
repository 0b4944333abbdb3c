// Bookkeeping for memory that is pinned in place. It does no locking and calls no driver.
//
// The system pins whole pages without a reference count, but callers pin byte ranges, and two
// ranges may share a page. So pages are pinned in disjoint spans, and each span stays pinned until
// the last range that overlaps it is removed.
#pragma once

#include <pinion/memory_source.h>

#include <cstddef>
#include <map>
#include <memory>
#include <vector>

namespace pinion {

struct PageSpan {
  std::byte* address;
  size_t size;
};

struct PinnedRange {
  std::byte* address;
  size_t size;
  std::vector<StreamId> users{};  // streams to wait for before unpinning
};

class RangeIndex {
 public:
  explicit RangeIndex(size_t page_size) : page_size_(page_size) {}

  // The pages of a range that are in no span yet. A partly covered page gets a separate span, so
  // that an adjacent range keeps only that page pinned.
  [[nodiscard]] std::vector<PageSpan> missing(std::byte* address, size_t size) const;

  // Adds a range that is not empty, and its missing() spans.
  PinnedRange& add(std::byte* address, size_t size);

  // Destroys the range, and returns the spans that no other range needs.
  std::vector<PageSpan> remove(PinnedRange& range);

  // The ranges that contain all of these bytes.
  std::vector<PinnedRange*> find(const void* address, size_t size);

 private:
  struct Holding {
    PageSpan span;
    std::vector<PinnedRange*> ranges;
  };
  using Holdings = std::map<const std::byte*, Holding>;  // by the span's end

  size_t page_size_;
  std::map<const PinnedRange*, std::unique_ptr<PinnedRange>> ranges_;
  Holdings holdings_;
};

}  // namespace pinion
