// The runtime that serves PyTorch in this process, and what fork() does to it.
#pragma once

#include <memory>

#include "backend/runtime/runtime.h"

namespace pinion {

// Makes `runtime` the process's, for good: tensors may be freed until the very end, so it is never
// destroyed. Call once.
void install_runtime(std::unique_ptr<Runtime> runtime);

// Throws before registration, and in a forked child.
Runtime& runtime();

// Null before registration. In a forked child only the pools' bookkeeping may be read: the
// driver's threads are gone.
Runtime* installed_runtime() noexcept;

// Whether this process was forked after registration.
bool in_forked_child() noexcept;

}  // namespace pinion
