// After a non-blocking copy, PyTorch tells CUDA's host allocator which stream reads the memory, and
// that allocator ignores memory that is not its own. Pinion's pool would then reuse a freed block
// too early. So a proxy replaces that allocator, records such copies, and forwards other calls.
//
// Where there is a GPU, factories with `pin_memory=True` ask CUDA's allocator whatever the
// accelerator is. So once the device is registered, the proxy serves them from Pinion's pool.
#include "backend/torch/cuda_host_allocator.h"

#include <ATen/core/CachingHostAllocator.h>

#include <mutex>
#include <utility>

#include "backend/torch/cuda_bridge.h"
#include "backend/torch/pinned_allocator.h"
#include "backend/torch/process_state.h"

namespace pinion {
namespace {

struct Proxy : at::HostAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    return (installed_runtime() != nullptr ? pinned_allocator() : inner)->allocate(bytes);
  }

  bool record_event(void* address, void* context, c10::Stream stream) override {
    PinnedSpace& space = *installed_pinned_space();
    return (space.driver().cuda_extension() != nullptr &&
            space.record_use(address, 1, cuda_stream(stream))) ||
           inner->record_event(address, context, stream);
  }

  at::HostAllocator* inner = at::getHostAllocator(at::kCUDA);
};

// Each version of PyTorch has other virtual functions. Forward_NAME<Base> overrides NAME, whatever
// its signature, if this version has it. A test checks the list below against PyTorch's header.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define PINION_OVERRIDE(name, qualifier)                                           \
  template <class Base, class Result, class Owner, class... Arguments>             \
  struct Override_##name<Base, Result (Owner::*)(Arguments...) qualifier> : Base { \
    Result name(Arguments... arguments) qualifier override {                       \
      return this->inner->name(std::forward<Arguments>(arguments)...);             \
    }                                                                              \
  };
#define PINION_FORWARD(name)           \
  template <class Base, class Member>  \
  struct Override_##name;              \
  PINION_OVERRIDE(name, )              \
  PINION_OVERRIDE(name, const)         \
  template <class Base>                \
  struct Forward_##name : Base {};     \
  template <class Base>                \
    requires requires { &Base::name; } \
  struct Forward_##name<Base> : Override_##name<Base, decltype(&Base::name)> {};
#define PINION_OPEN(name) Forward_##name <
#define PINION_CLOSE(name) >
// NOLINTEND(bugprone-macro-parentheses)

#define PINION_EACH_FUNCTION(APPLY)            \
  APPLY(is_simple_data_ptr)                    \
  APPLY(raw_deleter)                           \
  APPLY(allocation_stream_info)                \
  APPLY(copy_data)                             \
  APPLY(empty_cache)                           \
  APPLY(get_stats)                             \
  APPLY(reset_accumulated_stats)               \
  APPLY(reset_peak_stats)                      \
  APPLY(begin_allocate_to_pool)                \
  APPLY(end_allocate_to_pool)                  \
  APPLY(release_pool)                          \
  APPLY(create_pool)                           \
  APPLY(begin_allocate_current_thread_to_pool) \
  APPLY(end_allocate_current_thread_to_pool)   \
  APPLY(get_pool_use_count)                    \
  APPLY(retain_pool)                           \
  APPLY(is_host_mem_pool)                      \
  APPLY(record_history)                        \
  APPLY(is_history_enabled)                    \
  APPLY(get_segments)                          \
  APPLY(get_traces)                            \
  APPLY(record_external_register)              \
  APPLY(record_external_unregister)

PINION_EACH_FUNCTION(PINION_FORWARD)

using WholeProxy = PINION_EACH_FUNCTION(PINION_OPEN) Proxy PINION_EACH_FUNCTION(PINION_CLOSE);

}  // namespace

void install_cuda_host_proxy() {
  static std::once_flag once;
  std::call_once(once, [] { at::setHostAllocator(at::kCUDA, new WholeProxy, /*priority=*/1); });
}

}  // namespace pinion
