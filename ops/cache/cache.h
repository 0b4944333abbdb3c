// The core of CachedHashTensor: the hot rows of a host table, on a device.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "backend/embedding/hot_rows.h"
#include "backend/runtime/internal_api.h"
#include "ops/hash/columns.h"
#include "ops/hash/table.h"
#include "ops/hash/values.h"

namespace pinion::cache {

// The host looks up the keys and decides what is cached, so it never reads from the device. Any
// member may be called from any thread, and on any stream.
class Cache {
 public:
  // The limit on prefetches that no get() has matched yet. Exceeding it drops the oldest.
  static constexpr size_t kMaxPrefetches = 8;

  PINION_INTERNAL static std::shared_ptr<Cache> create(const hash::TypedTable& table,
                                                       const hash::Values& values,
                                                       at::Device device, int64_t max_rows);

  // As the table's own lookup, but the result is on the device.
  PINION_INTERNAL at::Tensor get(const hash::Query& query, const std::optional<at::Scalar>& fill);
  PINION_INTERNAL void prefetch(const hash::Query& query);
  // Call after rows of the table were written. Without `rows`, all rows are invalidated.
  PINION_INTERNAL void invalidate(const std::optional<at::Tensor>& rows);
  PINION_INTERNAL std::map<std::string, int64_t> stats();

 private:
  // Some of the table's rows on the device, outside the cache.
  struct Upload {
    std::vector<int64_t> rows;  // sorted
    at::Tensor bytes;
    std::optional<c10::Event> ready{};  // if it was made on the side stream
    uint64_t query = 0;                 // hash_of() the rows that the prefetch queried
  };
  struct Misses;
  struct Source;

  Cache(hash::Table table, hash::Values values, at::Device device, int64_t slots);

  [[nodiscard]] Misses misses_of(std::span<const int64_t> rows, std::span<int64_t> slots) const;
  [[nodiscard]] Upload upload(std::vector<int64_t> rows, const at::Tensor& extra_row = {}) const;
  std::vector<Source> sources_of(const Misses& misses, const at::Tensor& fill_row, Upload& fresh);
  at::Tensor serve(std::span<const int64_t> rows, const at::Tensor& fill_row);
  void use_on_current_stream();

  const hash::Table table_;
  const hash::Values values_;
  const at::Device device_;

  std::mutex mutex_;  // guards the rest
  at::Tensor slots_;  // one row of bytes for each slot
  embedding::HotRows hot_;
  std::deque<Upload> prefetched_;
  std::optional<c10::Stream> last_stream_;  // the last to use `slots_`
  std::optional<c10::Stream> side_stream_;
  int64_t hits_ = 0;
  int64_t misses_ = 0;
  int64_t rows_copied_ = 0;
  int64_t bytes_copied_ = 0;
};

}  // namespace pinion::cache
