#include "ops/hash/build.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "ops/aten/rows.h"
#include "ops/hash/launch.h"
#include "ops/hash/relabel.h"
#include "ops/hash/texts.h"

namespace pinion::hash {

void require_distinct(const Keys& keys) {
  const at::Tensor rows = relabel(keys.to(at::kCPU)).rows;
  // Before the first duplicate, each key's number is its position.
  const int64_t position = first_true(rows.ne(at::arange(keys.count())));
  TORCH_CHECK_VALUE(position < 0, "keys must be distinct, but ", keys.describe(position),
                    " is at positions ", rows[position].item<int64_t>(), " and ", position);
}

namespace {

// Fills the lines without looking for duplicates. `rows` is as for launch_append().
void place_words(const Table& table, const at::Tensor& words, const at::Tensor& rows,
                 int64_t row_end, uint64_t seed) {
  launch_build(table, words.narrow(0, 0, 0), seed);
  if (words.numel() > 0) {
    launch_append(table, words, rows, row_end);
  }
}

Table build_in(const at::Tensor& like, const Keys& given, int64_t capacity, uint64_t seed,
               int64_t spare_text = Table::kSpareTextBytes) {
  TORCH_CHECK_VALUE(given.items.dim() == 1, "keys must be one-dimensional, not of shape ",
                    given.items.sizes());
  Table::check_capacity(capacity);
  check_storage(given.items, "the keys");
  const int64_t count = given.count();
  const Keys keys = given.text ? checked_texts(given) : given;
  capacity = std::max({capacity, count, Table::kLeastCapacity});
  const int64_t text_capacity =
      keys.text ? keys.text->numel() + ((capacity - count) * spare_text) : 0;
  Table table = Table::holding(keys, capacity, text_capacity, like);
  const at::Tensor words =
      keys.text ? text_words(keys, seed) : table.words(table.keys(count)).values;
  if (launch_build(table, words, seed) >= 0) {
    require_distinct(keys);
    place_words(table, words, {}, count, seed);  // only the hashes of some strings were equal
  }
  return table;
}

}  // namespace

Table build(const Keys& keys, int64_t capacity, uint64_t seed) {
  return build_in(keys.items.new_empty({0}), keys, capacity, seed);
}

Table build_like(const Table& like, const Keys& keys, int64_t capacity, int64_t spare_text) {
  return build_in(like.lines(), keys, capacity, fresh_seed(), spare_text);
}

Table enlarged(const Table& table, int64_t capacity, int64_t text_capacity) {
  Table larger = Table::holding(table.keys(static_cast<int64_t>(table.header().rows)), capacity,
                                text_capacity, table.lines());
  launch_rehash(larger, table);
  return larger;
}

Table rekeyed(const Table& table, const Keys& keys, const at::Tensor& rows) {
  const auto row_end = static_cast<int64_t>(table.header().rows);
  const at::Tensor bits = as_bits(keys.items.cpu());
  at::Tensor spread = bits.new_zeros({row_end}).index_put_({rows.cpu()}, bits);
  if (keys.text) {  // an empty string ends where the one before it does
    spread = std::get<0>(spread.cummax(0));
  }
  Table result = Table::holding({spread.view(keys.items.scalar_type()), keys.text},
                                table.capacity(), table.text_capacity(), table.lines());
  const uint64_t seed = table.header().seed;
  place_words(result, keys.text ? text_words(keys, seed) : result.words(keys).values,
              rows.contiguous(), row_end, seed);
  if (keys.count() == 0) {  // the erased rows stay used
    Header header = new_header(seed, row_end);
    header.size = 0;
    result.lines()[0].copy_(at::from_blob(&header, {result.lines().size(1)}, at::kLong));
  }
  return result;
}

void wait_for_writes(const Table& table) {
  (void)table.header();
}

}  // namespace pinion::hash
