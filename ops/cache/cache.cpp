#include "ops/cache/cache.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/index_select.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <numeric>
#include <shared_mutex>
#include <span>
#include <utility>

#include "backend/embedding/cpu_kernels.h"
#include "backend/torch/compat.h"
#include "backend/torch/threads.h"
#include "ops/aten/rows.h"
#include "ops/cache/row_mover.h"
#include "ops/hash/lookup.h"
#include "ops/hash/ops.h"
#include "ops/hash/quantized.h"
#include "ops/memory/file_mapping.h"

namespace pinion::cache {
namespace {

using embedding::HotRows;
using Numbers = std::vector<int64_t>;

std::span<const int64_t> numbers_in(const at::Tensor& tensor) {
  return {tensor.const_data_ptr<int64_t>(), static_cast<size_t>(tensor.numel())};
}

hash::Lookup lookup_on_host(const hash::Table& table, const hash::Query& query) {
  TORCH_CHECK_VALUE(query.keys.count() <= UINT32_MAX, "a cache takes at most ", UINT32_MAX,
                    " keys in one query");
  return {table, query.keys.to(at::kCPU),
          query.valid.defined() ? std::optional(query.valid) : std::nullopt};
}

// Identifies the prefetch that a get() has used up. A collision only drops a prefetch early.
uint64_t hash_of(std::span<const int64_t> rows) {
  return std::accumulate(rows.begin(), rows.end(), uint64_t{0},
                         [](uint64_t sum, int64_t row) { return sum + hash::hash_key(row, 1); });
}

int64_t row_bytes_of(const hash::Values& values) {
  return row_elements(values.stored) * values.stored.element_size();
}

c10::Stream stream_now(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

}  // namespace

// The queries whose rows are not cached.
struct Cache::Misses {
  Numbers rows;       // distinct and sorted
  Numbers starts;     // where each row's part of `positions` starts, and then the total
  Numbers positions;  // in the query
  Numbers unknown;    // the positions of keys that the table lacks
};

// The rows that one upload supplies to the result, and to the cache's slots.
struct Cache::Source {
  const Upload* upload;
  Numbers misses{};                           // indices into Misses::rows
  Numbers indices{};                          // those rows' indices in the upload
  std::array<RowMover::List, 2> to_result{};  // from, to
  std::array<RowMover::List, 2> to_slots{};
};

Cache::Cache(hash::Table table, hash::Values values, at::Device device, int64_t slots)
    : table_(std::move(table)),
      values_(std::move(values)),
      device_(device),
      slots_(at::empty({std::max<int64_t>(slots, 1), row_bytes_of(values_)},
                       at::dtype(at::kByte).device(device))),
      hot_(values_.stored.size(0), slots) {
  if (!device.is_cpu()) {
    last_stream_ = stream_now(device);
  }
}

std::shared_ptr<Cache> Cache::create(const hash::TypedTable& table, const hash::Values& values,
                                     at::Device device, int64_t max_rows) {
  TORCH_CHECK_VALUE(table.table.device().is_cpu(), "CachedHashTensor: the table must be on the ",
                    "CPU, not on ", table.table.device());
  TORCH_CHECK_VALUE(device.is_cpu() || device.is_cuda() || device.type() == kDeviceType,
                    "CachedHashTensor: cannot cache rows on ", device);
  const int64_t slots = std::min(max_rows, values.stored.size(0));
  TORCH_CHECK_VALUE(max_rows >= 1 && std::cmp_less_equal(slots, HotRows::kMaxSlots),
                    "CachedHashTensor: max_rows must be from 1 to ", HotRows::kMaxSlots, ", not ",
                    max_rows);
  const c10::InferenceMode normal_tensors(false);
  return std::shared_ptr<Cache>(new Cache(table.table, values, device, slots));
}

Cache::Misses Cache::misses_of(std::span<const int64_t> rows, std::span<int64_t> slots) const {
  hot_.find(rows, slots);
  Misses misses;
  std::vector<uint64_t> pairs;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (rows[i] < 0) {
      misses.unknown.push_back(static_cast<int64_t>(i));
    } else if (slots[i] == HotRows::kAbsent) {
      pairs.push_back(static_cast<uint64_t>(rows[i]) << 32U | i);
    }
  }
  std::vector<uint64_t> spare(pairs.size());
  for (const uint64_t pair : embedding::sort_by_high_half(pairs, spare, values_.stored.size(0))) {
    if (const auto row = static_cast<int64_t>(pair >> 32U);
        misses.rows.empty() || row != misses.rows.back()) {
      misses.rows.push_back(row);
      misses.starts.push_back(std::ssize(misses.positions));
    }
    misses.positions.push_back(static_cast<uint32_t>(pair));
  }
  misses.starts.push_back(std::ssize(misses.positions));
  return misses;
}

// Queues the copy on the current stream.
Cache::Upload Cache::upload(Numbers rows, const at::Tensor& extra_row) const {
  const int64_t count = std::ssize(rows);
  const at::Tensor staged =
      staging_memory({count + (extra_row.defined() ? 1 : 0), slots_.size(1)}, device_);
  if (count > 0 && staged.numel() > 0) {
    const std::shared_lock reading(memory_gate());
    hash::check_storage(values_.stored, "the values");
    const at::Tensor bits = as_bits(values_.stored);
    const at::Tensor index = at::from_blob(rows.data(), {count}, at::kLong);
    at::Tensor out =
        staged.narrow(0, 0, count).view(bits.scalar_type()).view(gathered_shape(bits, index));
    at::index_select_out(out, bits, 0, index);
    check_mapped(values_.stored);
  }
  if (extra_row.defined()) {
    staged.narrow(0, count, 1).copy_(extra_row);
  }
  return {.rows = std::move(rows), .bytes = staged.to(device_, at::kByte, /*non_blocking=*/true)};
}

// The last source is `fresh`: a new upload of the rows that no prefetch has, then the fill row.
std::vector<Cache::Source> Cache::sources_of(const Misses& misses, const at::Tensor& fill_row,
                                             Upload& fresh) {
  std::vector<Source> sources;
  Numbers left(misses.rows.size());
  std::iota(left.begin(), left.end(), 0);
  for (Upload& each : prefetched_) {
    Source source{.upload = &each};
    auto next = each.rows.begin();
    std::erase_if(left, [&](int64_t miss) {
      next = std::find_if(next, each.rows.end(),
                          [&](int64_t row) { return row >= misses.rows[miss]; });
      if (next == each.rows.end() || *next != misses.rows[miss]) {
        return false;
      }
      source.misses.push_back(miss);
      source.indices.push_back(next - each.rows.begin());
      return true;
    });
    if (!source.misses.empty()) {
      if (each.ready) {
        each.ready->block(stream_now(device_));
        each.bytes.record_stream(stream_now(device_));
      }
      sources.push_back(std::move(source));
    }
  }
  Numbers rows(left.size());
  std::ranges::transform(left, rows.begin(), [&](int64_t miss) { return misses.rows[miss]; });
  fresh = upload(std::move(rows), misses.unknown.empty() ? at::Tensor() : fill_row);
  Source& last = sources.emplace_back(Source{.upload = &fresh, .misses = std::move(left)});
  last.indices.resize(last.misses.size());
  std::iota(last.indices.begin(), last.indices.end(), 0);
  return sources;
}

// Lookups read and write the slots, so a lookup on another stream must wait for the last one.
void Cache::use_on_current_stream() {
  if (last_stream_ && *last_stream_ != stream_now(device_)) {
    c10::Event done(device_.type());
    done.record(*last_stream_);
    done.block(stream_now(device_));
    slots_.record_stream(stream_now(device_));
    last_stream_ = stream_now(device_);
  }
}

at::Tensor Cache::serve(std::span<const int64_t> rows, const at::Tensor& fill_row) {
  use_on_current_stream();
  Numbers slots(rows.size());
  const Misses misses = misses_of(rows, slots);
  Upload fresh;
  std::vector<Source> sources = sources_of(misses, fill_row, fresh);

  Numbers new_slots(misses.rows.size());
  hot_.count_hits(slots);
  hot_.admit(misses.rows, new_slots);
  try {
    RowMover mover(device_);
    const RowMover::List cached = mover.list(slots);
    // All fresh rows are needed, so they are scattered to their first positions without a gather.
    Numbers firsts;
    int64_t missed = 0;
    for (Source& source : sources) {
      const bool is_fresh = source.upload == &fresh;
      std::array<Numbers, 4> lists;  // Source::to_result, then Source::to_slots
      for (size_t k = 0; k < source.misses.size(); ++k) {
        const int64_t miss = source.misses[k];
        int64_t i = misses.starts[miss];
        if (is_fresh) {
          firsts.push_back(misses.positions[i++]);
        }
        for (; i < misses.starts[miss + 1]; ++i) {
          lists[0].push_back(source.indices[k]);
          lists[1].push_back(misses.positions[i]);
        }
        if (new_slots[miss] != HotRows::kAbsent) {
          lists[2].push_back(source.indices[k]);
          lists[3].push_back(new_slots[miss]);
        }
      }
      if (is_fresh) {
        missed = std::ssize(firsts) + std::ssize(lists[0]);
        lists[0].insert(lists[0].end(), misses.unknown.size(), std::ssize(fresh.rows));
        lists[1].insert(lists[1].end(), misses.unknown.begin(), misses.unknown.end());
      }
      source.to_result = {mover.list(lists[0]), mover.list(lists[1])};
      source.to_slots = {mover.list(lists[2]), mover.list(lists[3])};
    }
    const RowMover::List first_positions = mover.list(firsts);
    const int64_t index_bytes = mover.send();

    // The slots are read before any is given to another row.
    at::Tensor result = mover.gather(slots_, cached);
    mover.scatter(result, first_positions, fresh.bytes.narrow(0, 0, first_positions.count));
    for (const Source& source : sources) {
      const at::Tensor& bytes = source.upload->bytes;
      mover.scatter(result, source.to_result[1], mover.gather(bytes, source.to_result[0]));
      mover.scatter(slots_, source.to_slots[1], mover.gather(bytes, source.to_slots[0]));
    }
    hits_ += std::ssize(rows) - std::ssize(misses.unknown) - missed;
    misses_ += missed;
    rows_copied_ += std::ssize(fresh.rows);
    bytes_copied_ += fresh.bytes.numel() + index_bytes;
    return result;
  } catch (...) {
    hot_.evict(misses.rows);  // their slots may not have been written
    throw;
  }
}

at::Tensor Cache::get(const hash::Query& query, const std::optional<at::Scalar>& fill) {
  const auto [rows, marker] = [&] {
    const hash::Lookup lookup = lookup_on_host(table_, query);
    return std::pair(lookup.find(), lookup.missing_value(values_.dtype, fill));
  }();
  const at::DimVector shape = values_.shape_for(rows.sizes());
  if (c10::multiply_integers(shape) == 0) {
    return at::empty(shape, at::dtype(values_.dtype).device(device_));
  }
  const at::Tensor fill_row =
      values_.bits != 0 ? hash::constant_row(values_, marker.item<float>())
                        : as_bits(marker).repeat({1, row_elements(values_.stored)}).view(at::kByte);

  std::unique_lock lock(mutex_);
  const at::Tensor bytes = serve(numbers_in(rows), fill_row);
  if (!prefetched_.empty()) {
    const auto used = std::ranges::find(prefetched_, hash_of(numbers_in(rows)), &Upload::query);
    prefetched_.erase(used, used + (used != prefetched_.end() ? 1 : 0));
  }
  lock.unlock();
  return (values_.bits != 0
              ? ops::hash_expand(bytes, values_.dtype, values_.bits, values_.row_shape)
              : bytes.view(values_.dtype))
      .view(shape);
}

void Cache::prefetch(const hash::Query& query) {
  const c10::InferenceMode normal_tensors(false);
  const at::Tensor rows = lookup_on_host(table_, query).find();
  Numbers slots(rows.numel());
  const std::scoped_lock lock(mutex_);
  Misses misses = misses_of(numbers_in(rows), slots);
  if (misses.rows.empty()) {
    return;
  }
  if (!side_stream_ && !device_.is_cpu()) {
    side_stream_ = c10::impl::VirtualGuardImpl(device_.type()).getStreamFromGlobalPool(device_);
  }
  const c10::OptionalStreamGuard beside(side_stream_);
  Upload made = upload(std::move(misses.rows));
  made.query = hash_of(numbers_in(rows));
  if (side_stream_) {
    made.ready.emplace(device_.type()).record(*side_stream_);
  }
  rows_copied_ += std::ssize(made.rows);
  bytes_copied_ += made.bytes.numel();
  prefetched_.push_back(std::move(made));
  if (prefetched_.size() > kMaxPrefetches) {
    prefetched_.pop_front();
  }
}

void Cache::invalidate(const std::optional<at::Tensor>& rows) {
  const std::scoped_lock lock(mutex_);
  if (!rows) {
    hot_.evict_all();
    prefetched_.clear();
    return;
  }
  const at::Tensor flat = rows->contiguous();
  hot_.evict(numbers_in(flat));
  // Overwrite stale row numbers with the preceding one, so a prefetch's other rows stay searchable.
  for (Upload& each : prefetched_) {
    for (const int64_t row : numbers_in(flat)) {
      const auto [first, end] = std::ranges::equal_range(each.rows, row);
      std::fill(first, end, first == each.rows.begin() ? -1 : *(first - 1));
    }
  }
}

std::map<std::string, int64_t> Cache::stats() {
  const std::scoped_lock lock(mutex_);
  return {{"hits", hits_},
          {"misses", misses_},
          {"rows_copied", rows_copied_},
          {"bytes_copied", bytes_copied_}};
}

}  // namespace pinion::cache
