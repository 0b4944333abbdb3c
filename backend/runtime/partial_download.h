// Downloads scattered rows of opaque memory, for as long as that beats downloading all of it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "backend/runtime/device.h"
#include "backend/runtime/stream.h"

namespace pinion {

// Each read uses the cheapest available method:
//   - the driver's gather_rows into scratch from the pool, and one download;
//   - a queued copy into scratch for each run of adjacent rows, and one download;
//   - a blocking copy for each run, which needs no scratch.
// Costs are in bytes: the size of the download that would take as long. With a synchronous driver
// every copy costs as much as a blocking one.
class PartialDownload {
 public:
  // At 1 to 2 GB/s into fresh host memory, about 20 us, 3 us and 50 ns.
  static constexpr uint64_t kBlockingCopyCost = uint64_t{32} << 10U;
  static constexpr uint64_t kQueuedCopyCost = uint64_t{4} << 10U;
  static constexpr uint64_t kRowCost = 64;  // its index, and the cache miss

  // Contiguous rows in device memory. The last may be cut short.
  struct Array {
    const void* address;
    uint64_t bytes;
    uint64_t row_bytes;
  };

  // All reads together may cost `budget`.
  PartialDownload(Device& device, const Stream& stream, uint64_t budget)
      : device_(device), stream_(stream), budget_(budget) {}

  // Whether the rest of the budget covers `rows` rows in `runs` runs.
  [[nodiscard]] bool affords(const Array& array, uint64_t runs, uint64_t rows);

  // Copies row indices[i] to row i of `to`, which is host memory. A negative index leaves that row
  // unspecified. Returns false if the rest of the budget does not cover the read.
  [[nodiscard]] bool read(const Array& array, std::span<const int64_t> indices, void* to);

 private:
  struct Plan {
    uint64_t cost;
    bool through_scratch;
  };

  Plan plan(const Array& array, uint64_t runs, uint64_t rows);
  bool driver_gathers(const Array& array);
  void read_through_scratch(const Array& array, std::span<const int64_t> indices, std::byte* to);
  void read_directly(const Array& array, std::span<const int64_t> indices, std::byte* to) const;

  Device& device_;
  const Stream& stream_;
  uint64_t budget_;
  bool pool_has_scratch_ = true;  // false once a scratch allocation has failed
  std::optional<bool> driver_gathers_;
};

}  // namespace pinion
