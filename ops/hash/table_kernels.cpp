// Kernels of the operators that make, copy and search a table.
#include <torch/library.h>

#include "backend/hash/layout.h"
#include "ops/hash/huge_pages.h"
#include "ops/hash/keys.h"
#include "ops/hash/launch.h"
#include "ops/hash/lookup.h"

namespace pinion::hash {
namespace {

at::Tensor find(const at::Tensor& table, const at::Tensor& keys, const at::Tensor& query,
                const std::optional<at::Tensor>& valid) {
  return Lookup(table, keys, query, valid).find();
}

at::Tensor build(const at::Tensor& keys, int64_t seed) {
  TORCH_CHECK_VALUE(keys.dim() == 1, "keys must be one-dimensional, not of shape ", keys.sizes());
  const auto count = static_cast<uint64_t>(keys.numel());
  TORCH_CHECK_VALUE(count <= kMaxKeys, "a table holds at most ", kMaxKeys, " keys, not ", count);
  const at::Tensor words = encode_keys(keys);
  const uint64_t buckets = bucket_count_for(count);
  at::Tensor table = empty_on_huge_pages(
      {static_cast<int64_t>(1 + buckets), kLineBytes / sizeof(int64_t)}, words.options());
  const int64_t duplicate =
      launch_build(keys.device(), {.struct_size = sizeof(PinionHashBuild),
                                   .table = table.mutable_data_ptr(),
                                   .bucket_count = buckets,
                                   .seed = static_cast<uint64_t>(seed),
                                   .keys = static_cast<const uint64_t*>(words.const_data_ptr()),
                                   .count = count});
  TORCH_CHECK_VALUE(duplicate < 0, "keys must be distinct, but ", describe_key(keys, duplicate),
                    " is at positions ",
                    find(table, keys, keys[duplicate], std::nullopt).item<int64_t>(), " and ",
                    duplicate);
  return table;
}

at::Tensor copy(const at::Tensor& part, at::Device device, bool non_blocking) {
  return empty_on_huge_pages(part.sizes(), part.options().device(device)).copy_(part, non_blocking);
}

void register_kernels(torch::Library& library) {
  library.impl("hash_build", TORCH_FN(build));
  library.impl("hash_find", TORCH_FN(find));
}

TORCH_LIBRARY_IMPL(pinion, CPU, library) {
  register_kernels(library);
}

TORCH_LIBRARY_IMPL(pinion, PrivateUse1, library) {
  register_kernels(library);
}

TORCH_LIBRARY_IMPL(pinion, CompositeExplicitAutograd, library) {
  library.impl("hash_copy", TORCH_FN(copy));
}

}  // namespace
}  // namespace pinion::hash
