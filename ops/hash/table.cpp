#include "ops/hash/table.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <shared_mutex>

#include "backend/hash/atomics.h"
#include "backend/runtime/table_locks.h"
#include "backend/torch/compat.h"
#include "backend/torch/pinned_allocator.h"
#include "ops/aten/rows.h"
#include "ops/hash/launch.h"
#include "ops/hash/texts.h"
#include "ops/memory/file_mapping.h"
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

void check_device(const at::Tensor& lines) {
  TORCH_CHECK_VALUE(lines.is_cpu() || lines.is_cuda() || is_pinion(lines),
                    "a table can be used on cpu, cuda or Pinion's device, not on ", lines.device());
}

Keys keys_among(at::TensorList parts) {
  TORCH_CHECK_VALUE(is_table(parts), "these tensors are not a Pinion hash table");
  check_device(parts[0]);
  for (const at::Tensor& part : parts) {
    check_storage(part, "the table");
  }
  return {parts[1], parts.size() == 3 ? std::optional(parts[2]) : std::nullopt};
}

at::Tensor allocate(at::IntArrayRef size, at::ScalarType dtype, const at::Tensor& like) {
  // A table that grows in inference mode is still used outside it.
  const c10::InferenceMode normal_tensor(false);
  if (like.is_cpu() && is_pinned_address(like.const_data_ptr())) {
    if (!is_pinned_in_place(like.storage())) {
      return pinned_empty(size, dtype);
    }
    at::Tensor tensor = empty_on_huge_pages(size, dtype);
    pin_(tensor);
    return tensor;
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
    zero_lazily(as_bits(copy).slice(0, vector.numel()));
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

Table Table::transformed(const std::function<at::Tensor(const at::Tensor&)>& transform) const {
  check_mapped(lines_);
  Table result{
      transform(lines_),
      {transform(keys_.items), keys_.text ? std::optional(transform(*keys_.text)) : std::nullopt}};
  check_mapped(lines_);
  return result;
}

Table Table::clone() const {
  return transformed([&](const at::Tensor& part) {
    return allocate(part.sizes(), part.scalar_type(), lines_).copy_(part);
  });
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
  check_device(lines_);
  const std::shared_lock reading(memory_gate());
  check_mapped(lines_);
  const at::Tensor line = lines_.is_cpu() ? lines_ : lines_[0].cpu();
  const auto& stored = *reinterpret_cast<const Header*>(line.const_data_ptr<int64_t>());
  // In this order, `size` cannot be ahead of `rows` while another thread inserts.
  const uint64_t size = load_acquire(stored.size);
  Header header = new_header(stored.seed, load_acquire(stored.rows));
  header.size = size;
  return header;
}

Keys Table::checked(const Keys& query, Use use) const {
  check_device(lines_);
  check_storage(query.items, "the keys");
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

void check_storage(const at::Tensor& tensor, const char* name) {
  if (tensor.numel() > 0 && tensor.has_storage()) {
    const size_t needed = at::detail::computeStorageNbytes(
        tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
    TORCH_CHECK(needed <= tensor.storage().nbytes(), "the storage of ", name, " has ",
                tensor.storage().nbytes(), " of the ", needed,
                " bytes that it needs; it was freed or resized");
  }
}

}  // namespace pinion::hash
