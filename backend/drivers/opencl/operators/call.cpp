#include "call.h"

#include <algorithm>
#include <string>

#include "tensors.h"

namespace pinion::drivers::opencl::operators {
namespace {

PinionTensor padded(PinionTensor tensor) {
  for (uint32_t d = tensor.rank; d < PINION_MAX_RANK; ++d) {
    tensor.sizes[d] = 1;
    tensor.strides[d] = 0;
  }
  tensor.rank = std::max(tensor.rank, 1U);
  return tensor;
}

}  // namespace

PinionTensor Call::tensor(size_t i) const {
  return padded(*given.arguments[i].tensor);
}

PinionTensor Call::result(size_t i) const {
  return padded(given.results[i]);
}

void* Call::scratch(uint64_t bytes) const {
  void* address = given.scratch(&given, bytes);
  if (address == nullptr) {
    throw Failure(PINION_OUT_OF_MEMORY,
                  "an operator needs " + std::to_string(bytes) +
                      " bytes of scratch memory, which the pool does not have");
  }
  return address;
}

PinionTensor Call::temporary(PinionType type, PinionTensor shape) const {
  shape.type = type;
  shape.count = 1;
  for (uint32_t d = shape.rank; d-- > 0;) {
    shape.strides[d] = shape.count;
    shape.count *= shape.sizes[d];
  }
  shape.address = scratch(shape.count * element_bytes(type));
  return padded(shape);
}

void decline(const char* reason) {
  throw Failure(PINION_UNSUPPORTED, reason);
}

}  // namespace pinion::drivers::opencl::operators
