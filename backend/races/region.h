// The bytes that a strided view covers, or some of its rows.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace pinion::races {

// Runs of equal length, repeated along some dimensions. It is never empty.
class Region {
 public:
  Region(const void* address, size_t bytes);
  // Strides are in elements, and not negative. No size is 0.
  Region(const void* address, size_t element_bytes, std::span<const int64_t> sizes,
         std::span<const int64_t> strides);

  // The address of the first byte, and the one after the last.
  [[nodiscard]] intptr_t start() const { return start_; }
  [[nodiscard]] intptr_t end() const;
  // Whether it has every byte in between.
  [[nodiscard]] bool is_dense() const { return dimensions_.empty(); }

  // Exact: interleaved views do not overlap. `other` is taken to lie `shift` bytes higher.
  [[nodiscard]] bool overlaps(const Region& other, int64_t shift = 0) const;
  // A hash of the contents, which the CPU must be able to read.
  [[nodiscard]] uint64_t fingerprint() const;

  auto operator<=>(const Region&) const = default;

 private:
  struct Dimension {
    int64_t stride;  // in bytes
    int64_t size;
    auto operator<=>(const Dimension&) const = default;
  };
  struct Part;

  intptr_t start_;
  int64_t run_bytes_;
  std::vector<Dimension> dimensions_;  // by rising stride
};

// What one access touches: a region, or for an indexed access, copies of one row.
class Footprint {
 public:
  // NOLINTNEXTLINE(misc-explicit-constructor): a region is a footprint.
  Footprint(Region whole) : row_(std::move(whole)) {}
  // The offsets are in bytes, and may repeat. There is at least one.
  Footprint(Region row, std::vector<int64_t> offsets);

  [[nodiscard]] const Region& row() const { return row_; }
  // Empty unless the access is indexed.
  [[nodiscard]] const std::vector<int64_t>& offsets() const { return offsets_; }
  [[nodiscard]] intptr_t start() const { return row_.start() + lowest_; }
  [[nodiscard]] intptr_t end() const { return row_.end() + highest_; }

  [[nodiscard]] bool overlaps(const Region& region) const;
  [[nodiscard]] bool overlaps(const Footprint& other) const;

  template <class Test>
  void erase_offsets_if(const Test& test) {
    std::erase_if(offsets_, test);
    offsets_.shrink_to_fit();
  }

 private:
  [[nodiscard]] bool has_row_in(const Region& region, int64_t shift) const;

  Region row_;
  mutable std::vector<int64_t> offsets_;  // sorted on demand, as most are never compared
  mutable bool is_sorted_ = false;
  int64_t lowest_ = 0;
  int64_t highest_ = 0;
};

}  // namespace pinion::races
