#include "ops/hash/table.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "backend/hash/atomics.h"
#include "backend/torch/compat.h"
#include "backend/torch/pinned_allocator.h"
#include "ops/aten/rows.h"
#include "ops/hash/launch.h"
#include "ops/hash/texts.h"
#include "ops/memory/huge_pages.h"
#include "ops/memory/pinning.h"

namespace pinion::hash {
namespace {

constexpr int64_t kLineWords = kLineBytes / sizeof(int64_t);

bool is_table(at::TensorList parts) {
  if (parts.size() != 2 && parts.size() != 3) {
    return false;
  }
  const at::Tensor& lines = parts[0];
  const auto is_dense = [&](const at::Tensor& part) {
    return part.layout() == at::kStrided && part.device() == lines.device() &&
           part.dim() == (&part == &lines ? 2 : 1) && part.is_contiguous();
  };
  return std::ranges::all_of(parts, is_dense) && lines.scalar_type() == at::kLong &&
         lines.size(0) >= 2 && lines.size(1) == kLineWords && parts[1].numel() > 0 &&
         lines.storage_offset() % 2 == 0 &&  // a GPU reads 16 aligned bytes at a time

         (parts.size() == 2 ||
          (parts[1].scalar_type() == at::kLong && parts[2].scalar_type() == at::kByte));
}

Keys keys_among(at::TensorList parts) {
  TORCH_CHECK_VALUE(is_table(parts), "these tensors are not a Pinion hash table");
  TORCH_CHECK_VALUE(parts[0].is_cpu() || parts[0].is_cuda() || is_pinion(parts[0]),
                    "a table can be used on cpu, cuda or Pinion's device, not on ",
                    parts[0].device());
  return {parts[1], parts.size() == 3 ? std::optional(parts[2]) : std::nullopt};
}

at::Tensor allocate(at::IntArrayRef size, at::ScalarType dtype, const at::Tensor& like) {
  // A table that grows in inference mode is still used outside it.
  const c10::InferenceMode normal_tensor(false);
  if (like.is_cpu() && is_pinned_address(like.const_data_ptr())) {
    return pinned_empty(size, dtype);
  }
  const at::TensorOptions options = at::device(like.device()).dtype(dtype);
  return like.is_cpu() && like.is_pinned() ? at::empty(size, options.pinned_memory(true))
                                           : empty_on_huge_pages(size, options);
}

// The spare part is zero, so that a saved table holds nothing but its own contents.
at::Tensor padded_copy(const at::Tensor& vector, int64_t size, const at::Tensor& like) {
  at::Tensor copy = allocate({size}, vector.scalar_type(), like);
  copy.slice(0, 0, vector.numel()).copy_(vector);
  if (size > vector.numel()) {
    as_bits(copy).slice(0, vector.numel()).zero_();
  }
  return copy;
}

}  // namespace

Table::Table(at::TensorList parts) : keys_(keys_among(parts)) {
  lines_ = parts[0];
}

void Table::check_capacity(int64_t capacity) {
  TORCH_CHECK_VALUE(capacity >= 0 && static_cast<uint64_t>(capacity) <= kMaxKeys,
                    "a table holds from 0 to ", kMaxKeys, " keys, not ", capacity);
}

Table Table::holding(const Keys& keys, int64_t capacity, int64_t text_capacity,
                     const at::Tensor& like) {
  check_capacity(capacity);
  check_key_dtype(keys.items.scalar_type());
  capacity = std::max(capacity, kLeastCapacity);
  const auto buckets = static_cast<int64_t>(bucket_count_for(capacity));
  std::vector parts{allocate({1 + buckets, kLineWords}, at::kLong, like),
                    padded_copy(keys.items.detach(), capacity, like)};
  if (keys.text) {
    parts.push_back(padded_copy(*keys.text, text_capacity, like));
  }
  return Table(parts);
}

std::vector<at::Tensor> Table::parts() const {
  std::vector parts{lines_, keys_.items};
  if (keys_.text) {
    parts.push_back(*keys_.text);
  }
  return parts;
}

Keys Table::keys(int64_t rows) const {
  const at::Tensor items = keys_.items.narrow(0, 0, rows);
  if (!keys_.text) {
    return items;
  }
  return {items, keys_.text->narrow(0, 0, rows > 0 ? items[rows - 1].item<int64_t>() : 0)};
}

Header Table::header() const {
  const at::Tensor line = lines_.is_cpu() ? lines_ : lines_[0].cpu();
  const auto& stored = *reinterpret_cast<const Header*>(line.const_data_ptr<int64_t>());
  // In this order, `size` cannot be ahead of `rows` while another thread inserts.
  const uint64_t size = load_acquire(stored.size);
  Header header = new_header(stored.seed, load_acquire(stored.rows));
  header.size = size;
  return header;
}

Keys Table::checked(const Keys& query, Use use) const {
  TORCH_CHECK_TYPE(query.text.has_value() == keys_.text.has_value(), "cannot query ",
                   keys_.text ? "string keys with numbers" : "number keys with strings");
  const bool read_by_gpu = use == Use::kRead && device().is_cpu() && is_gpu(query.items.device());
  TORCH_CHECK(query.items.is_cpu() || query.items.device() == device() || read_by_gpu,
              "the table is on ", device(), " and the query on ", query.items.device(),
              ", but they must be on the same device; move one with .to()");
  return query.text ? checked_texts(query) : Keys(query.items.contiguous());
}

Converted Table::words(const Keys& query) const {
  return query.text ? Converted{.values = text_words(query, header().seed), .exact = {}}
                    : number_words(query.items, keys_.items.scalar_type());
}

}  // namespace pinion::hash
