#include "backend/torch/autograd_threads.h"

#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/engine.h>

#include <utility>

#include "backend/torch/process_state.h"

namespace pinion {
namespace {

// Never instantiated. It only gives access to the engine's protected record of its threads.
struct EngineState : torch::autograd::Engine {
  static bool lacks_threads(int32_t devices) {
    const Engine& engine = get_default_engine();
    return engine.*&EngineState::thread_pool_shared_ != nullptr &&
           std::cmp_less((engine.*&EngineState::device_ready_queues_).size(), devices);
  }
};

}  // namespace

bool autograd_knows_devices() {
  return !EngineState::lacks_threads(runtime().device_count());
}

void keep_backward_on_this_thread() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

}  // namespace pinion
