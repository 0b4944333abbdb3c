// The masks of dropout. Other random operators are left to the CPU, so that a seed initialises a
// model as it does there.
#include <cmath>

#include "call.h"
#include "programs.h"

namespace pinion::drivers::opencl::operators {
namespace {

void bernoulli(const Call& call) {
  static const TypedKernel kKernel("bernoulli");
  const PinionTensor result = call.result();
  const auto limit = static_cast<uint64_t>(std::llround(call[1].real * 0x1p32));
  kKernel[result.type].launch(call.queue, items((result.count + 3) / 4), result.address,
                              result.type, result.count, limit, call.given.seed, call.given.offset);
}

}  // namespace

void add_random(Operators& operators) {
  operators.push_back(entry<bernoulli>("aten::bernoulli_.float", kAll, 0));
}

}  // namespace pinion::drivers::opencl::operators
