#include "ops/hash/keys.h"

namespace pinion::hash {
namespace {

bool is_integer(const at::Tensor& tensor) {
  return c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true);
}

Queries encode_integers(const at::Tensor& query, bool unsigned_table) {
  Queries queries{.words = encode_keys(query), .valid = {}};
  // With the top bit set, a word means different numbers as signed and as unsigned.
  if (unsigned_table != (query.scalar_type() == at::kUInt64)) {
    queries.valid = queries.words.ge(0);
  }
  return queries;
}

Queries encode_floats(const at::Tensor& query, bool unsigned_table) {
  const at::Tensor numbers = query.to(at::kDouble).contiguous();
  const at::Tensor valid = numbers.eq(numbers.trunc())
                               .logical_and_(numbers.ge(unsigned_table ? 0.0 : -0x1p63))
                               .logical_and_(numbers.lt(unsigned_table ? 0x1p64 : 0x1p63));
  const at::Tensor whole = numbers.masked_fill(valid.logical_not(), 0);
  return {.words = encode_keys(whole.to(unsigned_table ? at::kUInt64 : at::kLong)), .valid = valid};
}

}  // namespace

at::Tensor encode_keys(const at::Tensor& keys) {
  TORCH_CHECK_TYPE(is_integer(keys), "keys must be integers, not ", keys.scalar_type());
  if (keys.scalar_type() == at::kUInt64) {
    return keys.contiguous().view(at::kLong);
  }
  return (keys.scalar_type() == at::kLong ? keys : keys.to(at::kLong)).contiguous();
}

Queries encode_queries(const at::Tensor& query, const std::optional<at::Tensor>& valid,
                       at::ScalarType key_dtype) {
  TORCH_CHECK_TYPE(is_integer(query) || query.is_floating_point(),
                   "cannot query integer keys with ", query.scalar_type(), " values");
  const bool unsigned_table = key_dtype == at::kUInt64;
  Queries queries = is_integer(query) ? encode_integers(query, unsigned_table)
                                      : encode_floats(query, unsigned_table);
  if (valid) {
    TORCH_CHECK(valid->scalar_type() == at::kBool && valid->sizes() == query.sizes(),
                "`valid` must be a bool mask in the query's shape");
    const at::Tensor mask = valid->to(query.device());
    queries.valid = (queries.valid.defined() ? queries.valid.logical_and(mask) : mask).contiguous();
  }
  return queries;
}

std::string describe_key(const at::Tensor& keys, int64_t position) {
  const at::Tensor key = keys.reshape(-1)[position].cpu();
  if (key.is_floating_point()) {
    return c10::str(key.item<double>());
  }
  const auto word = encode_keys(key).item<int64_t>();
  return key.scalar_type() == at::kUInt64 ? std::to_string(static_cast<uint64_t>(word))
                                          : std::to_string(word);
}

}  // namespace pinion::hash
