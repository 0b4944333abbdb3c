#include "ops/hash/ops.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "ops/aten/on_cpu.h"
#include "ops/hash/launch.h"
#include "ops/hash/map.h"

TORCH_LIBRARY(pinion, library) {
  // These may synchronize, upload a query or read pinned memory, so CUDA graphs must not capture
  // them. That also keeps a table out of a graph's inputs, which are copied on every replay.
  const auto define = [&](const char* schema) {
    library.def(schema, {at::Tag::pt2_compliant_tag, at::Tag::cudagraph_unsafe});
  };
  // Without a seed, each call picks a random one.
  define("hash_build(Tensor keys, Tensor? text, SymInt capacity, int? seed) -> Tensor[]");
  // A copy in another dtype, which must hold every key exactly.
  define("hash_cast(Tensor keys, ScalarType dtype) -> Tensor");
  // A contiguous copy of one part, in memory that suits random reads.
  define("hash_copy(Tensor part, Device device, bool non_blocking) -> Tensor");
  // With `if_missing`, a miss raises an IndexError whose message ends with that text.
  define(
      "hash_find(Tensor[] table, Tensor query, Tensor? text, Tensor? valid, str? if_missing) -> "
      "Tensor");
  // Cannot grow the table.
  define("hash_insert(Tensor(a!)[] table, Tensor keys, Tensor? text) -> Tensor");
  define("hash_erase(Tensor(a!)[] table, Tensor query, Tensor? text, Tensor? valid) -> Tensor");
  // Does nothing. To a compiler it reads `rows` and writes the handle, so a later change of the map
  // cannot be moved before the lookup that produced `rows`.
  define("hash_fence(Tensor(a!) handle, Tensor rows) -> ()");
  define(
      "hash_gather(Tensor[] table, Tensor query, Tensor? text, Tensor? valid, Tensor values, "
      "Scalar? fill, bool sparse_grad=False) -> (Tensor, Tensor)");
  define(
      "hash_gather_into(Tensor[] table, Tensor query, Tensor? text, Tensor? valid, Tensor values, "
      "Scalar? fill, Tensor(a!) out) -> ()");
  // `stored` and the three arguments after it are a hash::Values.
  define(
      "hash_gather_quantized(Tensor[] table, Tensor query, Tensor? text, Tensor? valid, "
      "Tensor stored, ScalarType dtype, int bits, int[] row_shape, Scalar? fill) -> Tensor");
  define(
      "hash_gather_quantized_into(Tensor[] table, Tensor query, Tensor? text, Tensor? valid, "
      "Tensor stored, ScalarType dtype, int bits, int[] row_shape, Scalar? fill, Tensor(a!) out) "
      "-> ()");
  define("hash_expand(Tensor stored, ScalarType dtype, int bits, int[] row_shape) -> Tensor");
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

hash::Table table_for(at::TensorList parts) {
  const auto map = hash::Map::from_handle(parts);
  if (map == nullptr) {
    return hash::Table(parts);
  }
  const hash::Table table = map->snapshot().table;
  report_access(table, false);
  // The compiler backend for the device runs graphs on CPU aliases of their inputs.
  return parts[1].device() == table.device() ? table : table.transformed(cpu_alias);
}

std::tuple<at::Tensor, at::Tensor> hash_gather(at::TensorList table, const at::Tensor& query,
                                               const Optional& text, const Optional& valid,
                                               const at::Tensor& values,
                                               const std::optional<at::Scalar>& fill,
                                               bool sparse_grad) {
  return call<hash_gather>("pinion::hash_gather", table, query, text, valid, values, fill,
                           sparse_grad);
}

void hash_gather_into(at::TensorList table, const at::Tensor& query, const Optional& text,
                      const Optional& valid, const at::Tensor& values,
                      const std::optional<at::Scalar>& fill, const at::Tensor& out) {
  call<hash_gather_into>("pinion::hash_gather_into", table, query, text, valid, values, fill, out);
}

void hash_gather_quantized_into(at::TensorList table, const at::Tensor& query, const Optional& text,
                                const Optional& valid, const at::Tensor& stored,
                                at::ScalarType dtype, int64_t bits, at::IntArrayRef row_shape,
                                const std::optional<at::Scalar>& fill, const at::Tensor& out) {
  call<hash_gather_quantized_into>("pinion::hash_gather_quantized_into", table, query, text, valid,
                                   stored, dtype, bits, row_shape, fill, out);
}

at::Tensor hash_expand(const at::Tensor& stored, at::ScalarType dtype, int64_t bits,
                       at::IntArrayRef row_shape) {
  return call<hash_expand>("pinion::hash_expand", stored, dtype, bits, row_shape);
}

}  // namespace pinion::ops
