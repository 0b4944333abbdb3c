#include "ops/embedding/preview.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "ops/embedding/vectors.h"

namespace pinion::embedding {
namespace {

// The bags that have a new row are pooled again, from a copy of their rows. Their number varies too
// much from call to call for recycled memory.
struct Redone {
  PoolJob copy_old_rows;
  PoolJob pool_again;
  at::Tensor bags;
};

Redone redone(const Preview& preview) {
  const auto& [table, all_rows, bags, out] = preview.job;
  const std::span rows = span_of(all_rows);
  const int64_t* offsets = bags.offsets.defined() ? span_of(bags.offsets).data() : nullptr;
  const int64_t added = preview.new_rows.size(0);
  std::vector<int64_t> chosen;
  std::vector<int64_t> positions;
  std::vector<int64_t> old_rows;
  std::vector<int64_t> own_rows;
  std::vector<int64_t> own_offsets{0};
  for (int64_t bag = 0; bag < out.size(0); ++bag) {
    const int64_t first = offsets != nullptr ? offsets[bag] : bag;
    const std::span own = rows.subspan(first, offsets != nullptr ? offsets[bag + 1] - first : 1);
    if (std::ranges::none_of(own, [](int64_t row) { return row <= Preview::kFirstNewRow; })) {
      continue;
    }
    chosen.push_back(bag);
    for (int64_t position = first; int64_t& row : own) {
      positions.push_back(position++);
      own_rows.push_back(row >= 0    ? added + std::ssize(old_rows)
                         : row == -1 ? -1
                                     : Preview::kFirstNewRow - row);
      row >= 0 ? old_rows.push_back(row) : void();
      row = -1;
    }
    own_offsets.push_back(std::ssize(own_rows));
  }
  at::Tensor copy = preview.new_rows;
  if (!old_rows.empty()) {
    copy = at::empty({added + std::ssize(old_rows), table.size(1)}, table.options());
    copy.narrow(0, 0, added).copy_(preview.new_rows);
  }
  const Bags own_bags{
      offsets != nullptr ? tensor_of(own_offsets) : at::Tensor(),
      bags.weights.defined() ? bags.weights.take(tensor_of(positions)) : at::Tensor(), bags.mean};
  return {{table, tensor_of(old_rows), {}, copy.slice(0, added)},
          {copy, tensor_of(own_rows), own_bags,
           at::empty({std::ssize(chosen), table.size(1)}, out.options())},
          tensor_of(chosen)};
}

}  // namespace

void pool_previews(std::vector<Preview> previews) {
  std::vector<PoolJob> first;
  std::vector<PoolJob> second;
  std::vector<std::array<at::Tensor, 3>> writes;
  first.reserve(previews.size());
  for (Preview& preview : previews) {
    if (preview.new_rows.defined()) {
      auto [copy_old_rows, pool_again, bags] = redone(preview);
      writes.push_back({preview.job.out, bags, pool_again.out});
      first.push_back(std::move(copy_old_rows));
      second.push_back(std::move(pool_again));
    }
    first.push_back(std::move(preview.job));
  }
  pool(std::move(first));
  pool(std::move(second));
  for (const auto& [out, bags, values] : writes) {
    write_rows(out, bags, values);
  }
}

}  // namespace pinion::embedding
