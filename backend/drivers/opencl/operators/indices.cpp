#include "indices.h"

#include "../memory.h"
#include "elementwise.h"
#include "reductions.h"
#include "tensors.h"

namespace pinion::drivers::opencl::operators {

void check_indices(const Call& call, PinionTensor indices, int64_t low, uint64_t high,
                   int64_t exempt) {
  for (uint32_t d = 0; d < indices.rank; ++d) {
    indices = indices.strides[d] == 0 ? first_slice(indices, d) : indices;
  }
  const PinionTensor faults = call.temporary(PINION_TYPE_BOOL, indices);
  const PinionTensor any = call.temporary(PINION_TYPE_BOOL, {});
  compute(call, "is_out_of_range", faults, indices, low, high, exempt);
  reduce(call, Fold::kMax, any, faults);

  const Location at = for_reading(any.address);
  uint8_t found = 0;
  check(clEnqueueReadBuffer(call.queue.handle, at.buffer, CL_TRUE, at.offset, 1, &found, 0, nullptr,
                            nullptr),
        "clEnqueueReadBuffer");
  if (found != 0) {
    decline("an index is out of range");
  }
}

}  // namespace pinion::drivers::opencl::operators
