#include "ops/hash/launch.h"

#include "backend/hash/cpu_kernels.h"
#include "backend/torch/guard.h"
#include "backend/torch/process_state.h"
#include "backend/torch/threads.h"

namespace pinion::hash {
namespace {

// Null if the CPU's kernels are to do the work. The memory is then ready for them.
const PinionHashExtension* prepare(c10::Device device) {
  if (device.is_cpu()) {
    return nullptr;
  }
  const PinionHashExtension* extension = runtime().hash_extension();
  if (extension == nullptr) {
    current_stream(device).synchronize();
  }
  return extension;
}

}  // namespace

int64_t launch_build(c10::Device device, const PinionHashBuild& build) {
  const PinionHashExtension* extension = prepare(device);
  if (extension == nullptr) {
    return cpu_build(build, torch_threads());
  }
  const Stream& stream = current_stream(device);
  int64_t duplicate = -1;
  stream.driver().check(extension->build(stream.device(), stream.handle(), &build, &duplicate),
                        "hash build");
  return duplicate;
}

void launch_lookup(c10::Device device, const PinionHashLookup& lookup) {
  const PinionHashExtension* extension = prepare(device);
  if (extension == nullptr) {
    cpu_lookup(lookup, torch_threads());
    return;
  }
  const Stream& stream = current_stream(device);
  stream.driver().check(extension->lookup(stream.device(), stream.handle(), &lookup),
                        "hash lookup");
}

}  // namespace pinion::hash
