#include "ops/hash/owners.h"

#include <ATen/EmptyTensor.h>

#include <span>

#include "backend/keys/words.h"
#include "ops/files/dtype_names.h"
#include "ops/hash/numbers.h"
#include "ops/hash/texts.h"

namespace pinion::hash {

at::Tensor value_words(const at::Tensor& items, const std::string& kind) {
  at::Tensor words = number_words(items, items.scalar_type()).values;
  if (const WordType type = WordType::of(kind, name_of(items.scalar_type())); type != WordType()) {
    words = words.clone();
    to_value_words({static_cast<uint64_t*>(words.mutable_data_ptr()), words.nbytes() / 8}, type);
  }
  return words;
}

at::Tensor owners(const Keys& keys, const std::string& kind, int64_t ranks) {
  const at::ScalarType dtype = keys.items.scalar_type();
  const Keys own = keys.text ? checked_texts(keys) : Keys(number_words(keys.items, dtype).values);
  at::Tensor owners = at::detail::empty_cpu({keys.count()}, at::kLong);
  find_owners(static_cast<const uint64_t*>(own.items.const_data_ptr()),
              WordType::of(kind, name_of(dtype)), as_texts(own), ranks,
              {owners.mutable_data_ptr<int64_t>(), static_cast<size_t>(keys.count())});
  return owners;
}

}  // namespace pinion::hash
