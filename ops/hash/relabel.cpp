#include "ops/hash/relabel.h"

#include <ATen/ops/arange.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <random>
#include <span>

#include "backend/hash/cpu_kernels.h"
#include "backend/torch/compat.h"
#include "backend/torch/threads.h"
#include "ops/hash/launch.h"
#include "ops/hash/lookup.h"
#include "ops/hash/texts.h"
#include "ops/memory/huge_pages.h"

namespace pinion::hash {
namespace {

// Numbers the keys in a table that fits the cache. Gives up if too many of them are distinct.
std::optional<uint64_t> number_in_small_table(const Unique& unique) {
  constexpr uint64_t kCapacity = uint64_t{1} << 18U;
  if (unique.count <= (torch_threads().count() > 2 ? kCapacity / 32 : kCapacity / 2)) {
    return cpu_unique_few(unique);
  }
  constexpr uint64_t kSample = kCapacity / 8;
  const bool always_fits = unique.count <= 2 * kCapacity;
  const uint64_t capacity = always_fits ? unique.count : kCapacity;
  const uint64_t buckets = bucket_count_for(capacity);
  const at::Tensor lines =
      empty_on_huge_pages({static_cast<int64_t>((1 + buckets) * kLineBytes)}, at::kByte);
  cpu_build({.struct_size = sizeof(PinionHashBuild),
             .table = lines.mutable_data_ptr(),
             .bucket_count = buckets,
             .seed = unique.seed,
             .keys = nullptr,
             .count = 0},
            torch_threads());
  uint64_t distinct = 0;
  for (uint64_t done = 0; done < unique.count;) {
    // A sample of n among d keys has about n^2 / 2d duplicates.
    const bool will_overflow = done == kSample && (done - distinct) * capacity < done * done;
    if (will_overflow || (!always_fits && capacity - distinct < kSample)) {
      return std::nullopt;
    }
    const uint64_t step =
        done == 0 && !always_fits ? kSample : std::min(unique.count - done, capacity - distinct);
    distinct += cpu_insert(
        {.table = lines.mutable_data_ptr(),
         .bucket_count = buckets,
         .keys = unique.keys + done,
         .count = step,
         .rows = unique.rows + done,
         .items = static_cast<const std::byte*>(unique.items) + (done * unique.item_bytes),
         .added = static_cast<std::byte*>(unique.distinct) + (distinct * unique.item_bytes),
         .item_bytes = unique.item_bytes},
        torch_threads());
    done += step;
  }
  return distinct;
}

// Writes each word's number to `rows`. Returns each distinct word's first item, in a buffer with
// capacity for all the items.
at::Tensor first_items(const at::Tensor& words, const at::Tensor& items, const at::Tensor& rows,
                       uint64_t seed) {
  const at::Tensor distinct = empty_on_huge_pages({items.numel()}, items.scalar_type());
  Unique unique{.keys = static_cast<const uint64_t*>(words.const_data_ptr()),
                .count = static_cast<uint64_t>(words.numel()),
                .seed = seed,
                .rows = rows.mutable_data_ptr<int64_t>(),
                .scratch = nullptr,
                .items = items.const_data_ptr(),
                .distinct = distinct.mutable_data_ptr(),
                .item_bytes = static_cast<uint64_t>(items.itemsize())};
  std::optional<uint64_t> count = number_in_small_table(unique);
  if (!count) {
    const at::Tensor scratch = empty_on_huge_pages({words.numel()}, at::kInt);
    unique.scratch = static_cast<uint32_t*>(scratch.mutable_data_ptr());
    count = cpu_unique(unique, torch_threads());
  }
  return compat::view_of(distinct, distinct.scalar_type(), {static_cast<int64_t>(*count)}, {1}, 0);
}

Relabelled relabel_on_cpu(const Keys& keys) {
  const uint64_t seed = fresh_seed();
  const at::Tensor rows = empty_on_huge_pages(keys.items.sizes(), at::kLong);
  if (!keys.text) {
    const at::Tensor distinct = first_items(
        number_words(keys.items, keys.items.scalar_type()).values, keys.items, rows, seed);
    // Copy a small result, so that it does not keep the input-sized buffer alive.
    constexpr int64_t kMostSpare = 65536;
    const bool copies = keys.count() - distinct.numel() > std::max(distinct.numel(), kMostSpare);
    return {.distinct = copies ? distinct.clone() : distinct, .rows = rows};
  }
  const at::Tensor firsts =
      first_items(text_words(keys, seed), at::arange(keys.count()), rows, seed);
  const auto count = static_cast<int64_t>(
      cpu_separate_texts(as_texts(keys), std::span(rows.mutable_data_ptr<int64_t>(), rows.numel()),
                         firsts.mutable_data_ptr<int64_t>(), firsts.numel(), torch_threads()));
  return {.distinct = keys.take(firsts.as_strided({count}, {1})), .rows = rows};
}

// A table build keeps each word's first position. A prefix sum over those gives the numbers.
Relabelled relabel_on_gpu(const Keys& keys) {
  const at::Tensor numbers = keys.items.reshape(-1);
  const Table table = Table::holding(numbers.narrow(0, 0, 0), keys.count(), 0, numbers);
  const Lookup lookup(table, numbers);
  const at::Tensor positions = at::arange(keys.count(), lookup.words().options());
  if (launch_build(table, lookup.words(), fresh_seed()) < 0) {  // no duplicates, so none to count
    return {.distinct = numbers.clone(), .rows = positions.view(keys.items.sizes())};
  }
  const at::Tensor firsts = lookup.find();
  const at::Tensor is_first = firsts.eq(positions);
  return {.distinct = keys.take(is_first.nonzero()),
          .rows = is_first.cumsum(0).sub_(1).index_select(0, firsts).view(keys.items.sizes())};
}

}  // namespace

Relabelled relabel(const Keys& keys) {
  Table::check_capacity(keys.count());
  check_key_dtype(keys.items.scalar_type());
  check_storage(keys.items, "the keys");
  const at::Device device = keys.items.device();
  if (!keys.text && !working_device(device).is_cpu()) {
    return relabel_on_gpu(keys);
  }
  const Relabelled result = relabel_on_cpu(
      keys.text ? checked_texts(keys)
                : Keys((device.is_cpu() ? keys.items : keys.items.cpu()).contiguous()));
  return device.is_cpu() ? result : Relabelled{result.distinct.to(device), result.rows.to(device)};
}

uint64_t fresh_seed() {
  // std::random_device can take longer than a small build, so it only seeds a counter, once.
  static const uint64_t kStart = [] {
    std::random_device source;
    return std::uniform_int_distribution<uint64_t>()(source);
  }();
  static std::atomic<uint64_t> drawn = 0;
  return hash_key(hash_key(drawn++, kStart), ~kStart);
}

}  // namespace pinion::hash
