#include "ops/serving/table_parts.h"

#include <pinion/embedding_extension.h>

#include <algorithm>
#include <bit>

#include "ops/embedding/kernels.h"
#include "ops/embedding/vectors.h"
#include "ops/files/dtype_names.h"
#include "ops/hash/build.h"
#include "ops/hash/quantized.h"
#include "ops/hash/relabel.h"

namespace pinion::serving {
namespace {

// Numbers are stored as words, which the reader need not convert.
Keys as_stored(const Keys& keys) {
  const at::ScalarType dtype = hash::word_dtype(keys.items.scalar_type());
  return keys.text ? keys : hash::number_words(keys.items, dtype).values.view(dtype);
}

}  // namespace

void FileParts::describe(const std::string& prefix, const hash::KeyType& type,
                         const at::Tensor& weight) {
  const at::ScalarType dtype = weight.scalar_type();
  const bool keeps_dtype = bits_ == 0 || dtype == at::kHalf || dtype == at::kBFloat16;
  metadata.insert({{prefix + "key_kind", type.kind},
                   {prefix + "key_dtype", name_of(hash::word_dtype(type.dtype))},
                   {prefix + "id_dtype", name_of(type.dtype)},
                   {prefix + "value_dtype", name_of(keeps_dtype ? dtype : at::kFloat)},
                   {prefix + "weight_dtype", name_of(dtype)},
                   {prefix + "bits", std::to_string(bits_)},
                   {prefix + "row_shape", std::to_string(weight.size(1))}});
}

void FileParts::add_values(const std::string& prefix, const Keys& keys, const at::Tensor& rows) {
  const auto key_of = [&](int64_t row) { return keys.describe(row); };
  tensors_.emplace_back(
      prefix + "values",
      bits_ != 0 ? hash::quantize_to_cpu(hash::Values::plain(rows), bits_, key_of).stored : rows);
}

void FileParts::add_whole(const std::string& prefix, const embedding::Index& index,
                          const at::Tensor& weight) {
  const Keys keys = index.keys();
  const hash::Table table = hash::build(as_stored(keys), 0, hash::fresh_seed());
  tensors_.insert(tensors_.end(),
                  {{prefix + "table", table.lines()}, {prefix + "keys", table.keys().items}});
  if (const auto& text = table.keys().text) {
    tensors_.emplace_back(prefix + "key_text", *text);
  }
  add_values(prefix, keys, weight);
}

void FileParts::add_rows(const std::string& prefix, const embedding::Index& index,
                         const at::Tensor& weight, const std::vector<int64_t>& rows) {
  if (!rows.empty()) {
    const at::Tensor chosen = embedding::tensor_of(rows);
    const Keys keys = index.keys(chosen);
    add_keys(prefix + "keys", prefix + "key_text", keys);
    add_values(prefix, keys, embedding::read_rows(weight, chosen).cpu());
  }
}

void FileParts::add_keys(const std::string& items, const std::string& text, const Keys& keys) {
  if (keys.count() > 0) {
    tensors_.emplace_back(items, as_stored(keys).items);
    keys.text ? void(tensors_.emplace_back(text, *keys.text)) : void();
  }
}

int64_t FileParts::bytes_of_row(const at::Tensor& weight) const {
  return bits_ != 0 ? PINION_QUANTIZED_ROW_BYTES(weight.size(1), bits_)
                    : weight.size(1) * weight.element_size();
}

// The tensors with the most aligned sizes come first, so that each starts as aligned as it ends.
void FileParts::write(const std::filesystem::path& path) {
  std::ranges::sort(tensors_, {}, [](const auto& named) {
    return std::pair(-std::countr_zero(named.second.nbytes() | hash::kLineBytes),
                     std::string_view(named.first));
  });
  safetensors::write(path, metadata, tensors_, 0);
}

}  // namespace pinion::serving
