#include "backend/torch/threads.h"

#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>

namespace pinion {
namespace {

struct Job {
  void (*task)(void*, int32_t);
  void* context;
};

int32_t count() {
  return at::in_parallel_region() ? 1 : at::get_num_threads();
}

// at::parallel_for is inline OpenMP code: built here, it could bring in a second OpenMP runtime.
// torch_parallel_for uses PyTorch's runtime. It fails only if a task throws, which none may.
void run(int32_t tasks, void (*task)(void*, int32_t), void* context) {
  Job job{.task = task, .context = context};
  torch_parallel_for(
      0, tasks, 1,
      [](int64_t begin, int64_t end, void* opaque) {
        const Job& job = *static_cast<const Job*>(opaque);
        for (int64_t index = begin; index < end; ++index) {
          job.task(job.context, static_cast<int32_t>(index));
        }
      },
      &job);
}

}  // namespace

const PinionThreads& torch_threads() {
  static constexpr PinionThreads kThreads{.count = count, .run = run};
  return kThreads;
}

}  // namespace pinion
