// The device's ATen kernels. `aten` is a library for that namespace and the PrivateUse1 key.
#pragma once

#include <torch/library.h>

namespace pinion {

void register_factories(torch::Library& aten);
void register_views(torch::Library& aten);
void register_storage_ops(torch::Library& aten);
void register_copy(torch::Library& aten);
// These two save staging, so only opaque devices need them.
void register_fills(torch::Library& aten);
void register_row_ops(torch::Library& aten);
// Call last: it takes the operators that are left. `all` is a library for the namespace "_".
void register_fallback(torch::Library& aten, torch::Library& all);

}  // namespace pinion
