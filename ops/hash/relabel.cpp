#include "ops/hash/relabel.h"

#include <ATen/ops/arange.h>

#include <algorithm>
#include <atomic>
#include <random>
#include <span>
#include <utility>

#include "backend/hash/cpu_kernels.h"
#include "backend/torch/threads.h"
#include "ops/hash/launch.h"
#include "ops/hash/lookup.h"
#include "ops/hash/texts.h"
#include "ops/memory/huge_pages.h"

namespace pinion::hash {
namespace {

// The table in which words are numbered. A small one is much faster, and how many are distinct is
// known only at the end, so it starts small.
class Scratch {
 public:
  Scratch(uint64_t capacity, uint64_t seed) : lines_(allocate(capacity)), capacity_(capacity) {
    cpu_build({.struct_size = sizeof(PinionHashBuild),
               .table = table(),
               .bucket_count = bucket_count(),
               .seed = seed,
               .keys = nullptr,
               .count = 0},
              torch_threads());
  }

  [[nodiscard]] void* table() const { return lines_.mutable_data_ptr(); }
  [[nodiscard]] uint64_t bucket_count() const { return bucket_count_for(capacity_); }
  [[nodiscard]] uint64_t capacity() const { return capacity_; }

  void grow(uint64_t capacity) {
    const at::Tensor old = std::exchange(lines_, allocate(capacity));
    const uint64_t old_count = bucket_count_for(std::exchange(capacity_, capacity));
    cpu_rehash({.struct_size = sizeof(PinionHashRehash),
                .table = table(),
                .bucket_count = bucket_count(),
                .from = old.const_data_ptr(),
                .from_bucket_count = old_count},
               torch_threads());
  }

 private:
  static at::Tensor allocate(uint64_t capacity) {
    const uint64_t bytes = (1 + bucket_count_for(capacity)) * kLineBytes;
    return empty_on_huge_pages({static_cast<int64_t>(bytes)}, at::kByte);
  }

  at::Tensor lines_;
  uint64_t capacity_;
};

// If a share of recent words were repeats, those seen so far are about that share of all there are.
uint64_t next_capacity(uint64_t distinct, uint64_t remaining, double repeats) {
  const auto seen = static_cast<double>(distinct);
  const double estimate = std::max(4 * seen, 1.5 * seen / std::max(repeats, 1e-9));
  return static_cast<uint64_t>(std::min(estimate, seen + static_cast<double>(remaining)));
}

// Numbers the words in `rows`. Returns the item at the first position of each, with room for more.
at::Tensor first_items(const at::Tensor& words, const at::Tensor& items, const at::Tensor& rows,
                       uint64_t seed) {
  constexpr uint64_t kFirstCapacity = uint64_t{1} << 17U;
  const auto count = static_cast<uint64_t>(words.numel());
  const auto item_bytes = static_cast<uint64_t>(items.itemsize());
  const at::Tensor added = empty_on_huge_pages({items.numel()}, items.scalar_type());
  Scratch scratch(count <= 4 * kFirstCapacity ? count : kFirstCapacity, seed);
  uint64_t distinct = 0;
  for (uint64_t done = 0; done < count;) {
    const uint64_t step = std::min(count - done, scratch.capacity() - distinct);
    const uint64_t fresh = cpu_insert(
        {.table = scratch.table(),
         .bucket_count = scratch.bucket_count(),
         .keys = static_cast<const uint64_t*>(words.const_data_ptr()) + done,
         .count = step,
         .rows = rows.mutable_data_ptr<int64_t>() + done,
         .items = static_cast<const std::byte*>(items.const_data_ptr()) + (done * item_bytes),
         .added = static_cast<std::byte*>(added.mutable_data_ptr()) + (distinct * item_bytes),
         .item_bytes = item_bytes},
        torch_threads());
    done += step;
    distinct += fresh;
    if (scratch.capacity() - distinct < std::min(count - done, scratch.capacity() / 4)) {
      const double repeats = static_cast<double>(step - fresh) / static_cast<double>(step);
      scratch.grow(next_capacity(distinct, count - done, repeats));
    }
  }
  return added.narrow(0, 0, static_cast<int64_t>(distinct));
}

Relabelled relabel_on_cpu(const Keys& keys) {
  const uint64_t seed = fresh_seed();
  const at::Tensor rows = empty_on_huge_pages(keys.items.sizes(), at::kLong);
  if (!keys.text) {
    const at::Tensor distinct = first_items(
        number_words(keys.items, keys.items.scalar_type()).values, keys.items, rows, seed);
    // A few keys must not hold on to room for many.
    return {.distinct = 2 * distinct.numel() < keys.count() ? distinct.clone() : distinct,
            .rows = rows};
  }
  const at::Tensor firsts =
      first_items(text_words(keys, seed), at::arange(keys.count()), rows, seed);
  const auto count = static_cast<int64_t>(
      cpu_separate_texts(as_texts(keys), std::span(rows.mutable_data_ptr<int64_t>(), rows.numel()),
                         firsts.mutable_data_ptr<int64_t>(), firsts.numel(), torch_threads()));
  return {.distinct = keys.take(firsts.as_strided({count}, {1})), .rows = rows};
}

// A build keeps each word's first position, and PyTorch's own kernels can count those.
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
  const Relabelled result =
      relabel_on_cpu(keys.text ? checked_texts(keys) : Keys(keys.items.cpu().contiguous()));
  return {.distinct = result.distinct.to(device), .rows = result.rows.to(device)};
}

uint64_t fresh_seed() {
  // The system's source can take longer than a small build, so it is asked once.
  static const uint64_t kStart = [] {
    std::random_device source;
    return std::uniform_int_distribution<uint64_t>()(source);
  }();
  static std::atomic<uint64_t> drawn = 0;
  return hash_key(hash_key(drawn++, kStart), ~kStart);
}

}  // namespace pinion::hash
