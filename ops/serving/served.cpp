#include "ops/serving/served.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "backend/serving/lookup.h"
#include "backend/torch/compat.h"
#include "backend/torch/errors.h"
#include "backend/torch/threads.h"
#include "ops/embedding/table.h"
#include "ops/embedding/vectors.h"
#include "ops/files/dtype_names.h"
#include "ops/hash/texts.h"
#include "ops/memory/recycled.h"

namespace pinion::serving {
namespace {

// Shards widen their types separately, so there may be several.
Lookup lookup_of(const Version& version, const Module& module, const hash::Column& ids) {
  for (const hash::Run& run : ids.runs) {
    TORCH_CHECK_TYPE(compat::is_plain(run.values), "a reader needs ids that have their own memory");
  }
  Lookup lookup(version, module, c10::multiply_integers(ids.shape), torch_threads());
  const Table& table = version.table_of(module);
  std::vector<hash::KeyType> types;
  for (size_t i = 0; i < table.shards.size(); ++i) {
    const hash::KeyType type{table.shards[i].base().kind, known_dtype(table.id_dtypes[i])};
    if (table.shards[i].is_open() || std::ranges::count(types, type) > 0) {
      continue;
    }
    const auto [keys, valid] = hash::encode_query_as(ids, types.emplace_back(type), false);
    const Keys texts = keys.text ? hash::checked_texts(keys) : Keys(at::Tensor());
    const hash::Converted words =
        keys.text ? hash::Converted() : hash::number_words(keys.items.cpu(), type.dtype);
    at::Tensor mask = hash::both(valid.defined() ? valid.cpu() : valid, words.exact);
    mask = hash::both(mask, ids.null.defined() ? ids.null.cpu().logical_not() : ids.null);
    mask = mask.defined() ? mask.contiguous() : mask;
    const auto address = [](const at::Tensor& each) {
      return each.defined() ? each.const_data_ptr() : nullptr;
    };
    lookup.find(type.kind, {static_cast<uint64_t>(keys.count()),
                            hash::WordType::of(type.kind, table.id_dtypes[i]),
                            static_cast<const uint64_t*>(address(words.values)),
                            hash::as_texts(texts), static_cast<const uint8_t*>(address(mask))});
  }
  return lookup;
}

}  // namespace

std::unique_ptr<Reader> open_reader(const std::filesystem::path& path) {
  return with_torch_errors([&] { return std::make_unique<Reader>(path, torch_threads()); });
}

at::Tensor find_ids(const Version& version, const Module& module, const hash::Column& ids) {
  return with_torch_errors([&] {
    const Lookup lookup = lookup_of(version, module, ids);
    at::Tensor numbers = at::empty(ids.shape, at::kLong);
    lookup.write_numbers(numbers.mutable_data_ptr<int64_t>());
    return numbers;
  });
}

at::Tensor look_up(const Version& version, const Module& module, const hash::Column& ids,
                   const std::optional<embedding::BagInput>& bags) {
  const safetensors::StoredRows* rows = describe(version.table_of(module)).rows;
  TORCH_CHECK_TYPE(rows != nullptr, "the table stores no rows; find() gives each id's number");
  const at::NoGradGuard no_gradient;
  const at::Tensor like = at::empty({0}, known_dtype(rows->dtype));
  const embedding::Bags own = bags ? checked_bags(*bags, ids.shape, like) : embedding::Bags();
  const at::Tensor weights = own.weights.defined() ? own.weights.cpu().contiguous() : own.weights;
  at::DimVector shape =
      bags ? at::DimVector{own.count(0)} : at::DimVector(ids.shape.begin(), ids.shape.end());
  shape.append(rows->row_shape.begin(), rows->row_shape.end());
  return with_torch_errors([&] {
    const Lookup lookup = lookup_of(version, module, ids);
    at::Tensor out = recycled_empty(shape, like.options());
    const std::span bytes(static_cast<std::byte*>(out.mutable_data_ptr()), out.nbytes());
    bags ? lookup.write_bags({embedding::span_of(own.offsets),
                              weights.defined() ? weights.const_data_ptr() : nullptr, own.mean},
                             bytes)
         : lookup.write_rows(bytes);
    return out;
  });
}

}  // namespace pinion::serving
