#include "ops/graph/node_ids.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <pinion/threads.hpp>

#include <algorithm>
#include <atomic>

#include "backend/graph/node_set.h"
#include "backend/hash/cpu_kernels.h"
#include "backend/torch/threads.h"
#include "ops/aten/rows.h"
#include "ops/hash/build.h"
#include "ops/hash/lookup.h"
#include "ops/hash/relabel.h"
#include "ops/hash/updates.h"
#include "ops/memory/recycled.h"

namespace pinion::graph {
namespace {

constexpr uint64_t kNumbersPerThread = 16384;

bool is_integer(at::ScalarType dtype) {
  return c10::isIntegralType(dtype, /*includeBool=*/false);
}

// Such ids are widened to int64 one slice at a time, which avoids a copy of the whole column.
bool are_small_integers(const hash::Column& ids, const hash::TypedTable& nodes) {
  return nodes.type() == hash::KeyType{} && ids.category == hash::kNumberKind &&
         ids.runs.size() == 1 && !ids.runs[0].where.defined() &&
         is_integer(ids.runs[0].type.dtype) && ids.runs[0].type.dtype != at::kUInt64;
}

Keys slice_of(const Keys& keys, int64_t begin, int64_t end) {
  const at::Tensor items = keys.items.slice(0, begin, end);
  if (!keys.text) {
    return items;
  }
  const int64_t start = begin > 0 ? keys.items[begin - 1].item<int64_t>() : 0;
  return {items.sub(start), keys.text->slice(0, start, items[-1].item<int64_t>())};
}

}  // namespace

int64_t check_column(const hash::Column& column, const std::string& name) {
  TORCH_CHECK_VALUE(column.shape.size() == 1, name, " must have 1 dimension, not ",
                    column.shape.size());
  const int64_t null = column.null.defined() ? hash::first_true(column.null) : -1;
  TORCH_CHECK_VALUE(null < 0, name, " must not be null, but there is a null at position ", null);
  for (const hash::Run& run : column.runs) {
    if (run.values.is_floating_point() || run.values.is_complex()) {
      const int64_t nan = hash::first_true(hash::both(run.values.isnan(), run.where));
      TORCH_CHECK_VALUE(nan < 0, name, " must not be null, but there is a NaN at position ", nan);
    }
  }
  return column.shape[0];
}

int64_t check_ids(const hash::Column& ids, const std::string& name) {
  const int64_t count = check_column(ids, name);
  TORCH_CHECK_TYPE(count == 0 || ids.runs.size() != 1 || ids.runs[0].type.dtype != at::kBool, name,
                   " must hold ids, not a mask of torch.bool");
  return count;
}

hash::TypedTable no_nodes() {
  return {.table = hash::build(at::empty({0}, at::kLong), 0, hash::fresh_seed()),
          .kind = hash::kNumberKind};
}

void widen_for_ids(const hash::Column& ids, hash::TypedTable& nodes) {
  if (ids.shape[0] > 0 && !are_small_integers(ids, nodes)) {
    hash::widen_for(ids, nodes);
  }
}

Keys fitted_ids(const hash::Column& ids, const hash::TypedTable& nodes) {
  if (ids.shape[0] == 0) {
    return nodes.table.keys(0);
  }
  return are_small_integers(ids, nodes) ? Keys(ids.runs[0].values)
                                        : hash::encode_keys(ids, nodes.type()).first;
}

// Earlier slices have usually added most keys, so each slice is looked up and only misses inserted.
Array<uint32_t> number(const Keys& keys, hash::Table& nodes) {
  constexpr int64_t kSlice = 1U << 18U;
  Array<uint32_t> numbers(keys.count());
  Array<int64_t> missed(std::min(keys.count(), kSlice));
  for (int64_t first = 0; first < keys.count(); first += kSlice) {
    const Keys slice = slice_of(keys, first, first + kSlice);
    uint32_t* own = numbers.begin() + first;
    std::atomic<bool> has_misses = false;
    hash::cpu_lookup_in_batches(hash::Lookup(nodes, slice).request_on_cpu(), torch_threads(),
                                kNumbersPerThread / 4,
                                [&](uint64_t start, std::span<const int64_t> rows) {
                                  std::ranges::copy(rows, own + start);
                                  if (std::ranges::min(rows) < 0) {
                                    has_misses = true;
                                  }
                                });
    if (!has_misses) {
      continue;
    }
    int64_t count = 0;
    for (int64_t i = 0, end = slice.count(); i < end; ++i) {
      missed[count] = i;
      count += own[i] == kNoNode ? 1 : 0;
    }
    const at::Tensor rows =
        hash::insert(nodes, slice.take(at::from_blob(missed.begin(), {count}, at::kLong)),
                     hash::Growth::kAllowed);
    const auto* row = rows.const_data_ptr<int64_t>();
    for (int64_t i = 0; i < count; ++i) {
      own[missed[i]] = row[i];
    }
  }
  return numbers;
}

FoundSeeds find_seeds(const hash::Column& seeds, const hash::TypedTable& nodes) {
  hash::TypedTable typed = nodes;
  if (nodes.table.header().rows == 0) {
    widen_for_ids(seeds, typed);
  }
  const hash::KeyType type = typed.type();
  const bool wants_integers = type.kind == hash::kNumberKind && is_integer(type.dtype);
  for (const hash::Run& run : seeds.runs) {
    TORCH_CHECK_TYPE(seeds.shape[0] == 0 || (seeds.category == type.category() &&
                                             (!wants_integers || is_integer(run.type.dtype))),
                     "the seeds must hold ",
                     wants_integers ? "integer ids" : hash::describe_category(type.category()),
                     ", not ", run.type.name());
  }
  Keys keys = fitted_ids(seeds, typed);
  keys.items = keys.items.to(type.dtype).contiguous();
  return {.keys = keys, .kind = type.kind, .nodes = hash::Lookup(typed.table, keys).find()};
}

void widen_numbers(std::span<const uint32_t> numbers, int64_t* out) {
  Partition(torch_threads(), numbers.size(), kNumbersPerThread)
      .run([&](int32_t /*part*/, uint64_t begin, uint64_t end) {
        std::copy(numbers.data() + begin, numbers.data() + end, out + begin);
      });
}

Keys keys_after(const Keys& seeds, std::span<const uint32_t> others, const hash::Table& nodes) {
  if (others.empty()) {
    return {seeds.items.clone(), seeds.text};
  }
  const at::ScalarType dtype = seeds.items.scalar_type();
  if (seeds.text || seeds.items.itemsize() != sizeof(int64_t)) {
    const at::Tensor rows = at::empty({std::ssize(others)}, at::kLong);
    widen_numbers(others, rows.mutable_data_ptr<int64_t>());
    const Keys rest = nodes.keys(static_cast<int64_t>(nodes.header().rows)).take(rows);
    if (!seeds.text || !rest.text) {
      return at::cat({as_bits(seeds.items), as_bits(rest.items)}).view(dtype);
    }
    const int64_t used = seeds.count() > 0 ? seeds.items[-1].item<int64_t>() : 0;
    return {at::cat({seeds.items, rest.items.add(used)}),
            at::cat({seeds.text->narrow(0, 0, used), *rest.text})};
  }
  const at::Tensor result = recycled_empty({seeds.count() + std::ssize(others)}, dtype);
  int64_t* out = std::copy_n(static_cast<const int64_t*>(seeds.items.const_data_ptr()),
                             seeds.count(), static_cast<int64_t*>(result.mutable_data_ptr()));
  const auto* keys = static_cast<const int64_t*>(nodes.keys().items.const_data_ptr());
  Partition(torch_threads(), others.size(), kNumbersPerThread / 4)
      .run([&](int32_t /*part*/, uint64_t begin, uint64_t end) {
        for (uint64_t i = begin; i < end; ++i) {
          __builtin_prefetch(keys + others[std::min(i + 32, end - 1)]);
          out[i] = keys[others[i]];
        }
      });
  return result;
}

}  // namespace pinion::graph
