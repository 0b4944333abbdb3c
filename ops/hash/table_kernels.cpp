// Kernels of the operators that make, copy, search and change a table.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>

#include "backend/torch/compat.h"
#include "ops/hash/build.h"
#include "ops/hash/lookup.h"
#include "ops/hash/map.h"
#include "ops/hash/ops.h"
#include "ops/hash/relabel.h"
#include "ops/memory/huge_pages.h"

namespace pinion::hash {
namespace {

using ops::Optional;

std::vector<at::Tensor> build_kernel(const at::Tensor& keys, const Optional& text, int64_t capacity,
                                     std::optional<int64_t> seed) {
  return build({keys, text}, capacity, seed ? static_cast<uint64_t>(*seed) : fresh_seed()).parts();
}

at::Tensor cast_kernel(const at::Tensor& keys, at::ScalarType dtype) {
  return cast_keys(keys, dtype).clone(at::MemoryFormat::Contiguous);
}

at::Tensor find_kernel(at::TensorList parts, const at::Tensor& query, const Optional& text,
                       const Optional& valid, std::optional<std::string_view> if_missing) {
  const Lookup lookup(ops::table_for(parts), {query, text}, valid);
  at::Tensor rows = lookup.find();
  if (if_missing) {
    lookup.require_found(rows, std::string(*if_missing));
  }
  return rows;
}

at::Tensor copy_kernel(const at::Tensor& part, at::Device device, bool non_blocking) {
  const std::shared_lock reading(memory_gate());
  return copy_to_huge_pages(part, device, non_blocking);
}

// A map that was built inside the graph has no handle yet, and no other user either.
std::shared_ptr<Map> map_for(at::TensorList parts) {
  std::shared_ptr<Map> map = Map::from_handle(parts);
  return map != nullptr ? map : Map::create({{Table(parts), {}}});
}

at::Tensor after_change(at::TensorList parts, const at::Tensor& result) {
  std::ranges::for_each(parts, compat::mark_written);
  return result.to(parts[1].device());  // a graph on CPU aliases expects a CPU result
}

at::Tensor insert_kernel(at::TensorList parts, const at::Tensor& keys, const Optional& text) {
  return after_change(parts, map_for(parts)->insert({keys, text}, Growth::kRefused));
}

at::Tensor erase_kernel(at::TensorList parts, const at::Tensor& query, const Optional& text,
                        const Optional& valid) {
  return after_change(parts, map_for(parts)->erase({query, text}, valid));
}

void fence_kernel(const at::Tensor& /*handle*/, const at::Tensor& /*rows*/) {}

TORCH_LIBRARY_IMPL(pinion, CompositeExplicitAutograd, library) {
  library.impl("hash_build", TORCH_FN(build_kernel));
  library.impl("hash_cast", TORCH_FN(cast_kernel));
  library.impl("hash_copy", TORCH_FN(copy_kernel));
  library.impl("hash_find", TORCH_FN(find_kernel));
  library.impl("hash_insert", TORCH_FN(insert_kernel));
  library.impl("hash_erase", TORCH_FN(erase_kernel));
  library.impl("hash_fence", TORCH_FN(fence_kernel));
}

// No gradient passes through a key.
void skip_autograd(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  op.callBoxed(stack);
}

TORCH_LIBRARY_IMPL(pinion, Autograd, library) {
  for (const char* name : {"hash_build", "hash_cast", "hash_copy", "hash_find", "hash_insert",
                           "hash_erase", "hash_fence"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<skip_autograd>());
  }
}

}  // namespace
}  // namespace pinion::hash
