#include "ops/hash/ops.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

TORCH_LIBRARY(pinion, library) {
  library.def("hash_build(Tensor keys, int seed) -> Tensor");
  library.def("hash_copy(Tensor part, Device device, bool non_blocking) -> Tensor");
  library.def("hash_find(Tensor table, Tensor keys, Tensor query, Tensor? valid) -> Tensor");
  library.def(
      "hash_gather(Tensor table, Tensor keys, Tensor values, Tensor query, Tensor? valid, "
      "Scalar? fill) -> (Tensor, Tensor)");
  library.def(
      "hash_gather_into(Tensor table, Tensor keys, Tensor values, Tensor query, Tensor? valid, "
      "Scalar? fill, Tensor(a!) out) -> ()");
}

namespace pinion::ops {
namespace {

// Calls the operator `name`, which has the signature of the function `kLike`.
template <auto kLike, class... Args>
auto call(const char* name, const Args&... args) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow(name, "")
                             .typed<std::remove_pointer_t<decltype(kLike)>>();
  return op.call(args...);
}

}  // namespace

at::Tensor hash_build(const at::Tensor& keys, int64_t seed) {
  return call<hash_build>("pinion::hash_build", keys, seed);
}

at::Tensor hash_copy(const at::Tensor& part, at::Device device, bool non_blocking) {
  return call<hash_copy>("pinion::hash_copy", part, device, non_blocking);
}

at::Tensor hash_find(const at::Tensor& table, const at::Tensor& keys, const at::Tensor& query,
                     const std::optional<at::Tensor>& valid) {
  return call<hash_find>("pinion::hash_find", table, keys, query, valid);
}

std::tuple<at::Tensor, at::Tensor> hash_gather(const at::Tensor& table, const at::Tensor& keys,
                                               const at::Tensor& values, const at::Tensor& query,
                                               const std::optional<at::Tensor>& valid,
                                               const std::optional<at::Scalar>& fill) {
  return call<hash_gather>("pinion::hash_gather", table, keys, values, query, valid, fill);
}

void hash_gather_into(const at::Tensor& table, const at::Tensor& keys, const at::Tensor& values,
                      const at::Tensor& query, const std::optional<at::Tensor>& valid,
                      const std::optional<at::Scalar>& fill, const at::Tensor& out) {
  call<hash_gather_into>("pinion::hash_gather_into", table, keys, values, query, valid, fill, out);
}

}  // namespace pinion::ops
