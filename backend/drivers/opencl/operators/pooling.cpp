// Maximum and average pooling in two dimensions, and their gradients. All tensors are contiguous.
#include <cstdint>
#include <utility>

#include "call.h"
#include "programs.h"

namespace pinion::drivers::opencl::operators {
namespace {

// As in pooling.cl.
struct Pooling {
  cl_int2 image;
  cl_int2 pooled;
  cl_int2 extent;  // of a window, gaps included
  cl_int2 stride;
  cl_int2 padding;
  cl_int2 dilation;
  int32_t divisor;
  int32_t counts_padding;
};

// Sums and products of two such numbers still fit.
template <class Number>
int32_t narrow(Number number) {
  if (std::cmp_greater(number, INT16_MAX) || std::cmp_less(number, INT16_MIN)) {
    decline("a size of the pooling has more than 16 bits");
  }
  return static_cast<int32_t>(number);
}

// A list of one number serves both dimensions.
cl_int2 pair_of(const PinionValue& list) {
  return {{narrow(list.items[list.count - 1].integer), narrow(list.items[0].integer)}};
}

cl_int2 plane_of(const PinionTensor& tensor) {
  return {{narrow(tensor.sizes[tensor.rank - 1]), narrow(tensor.sizes[tensor.rank - 2])}};
}

template <bool kMaximum, bool kBackward>
void pooling(const Call& call) {
  static Kernel& kernel = real_program().kernel(kBackward ? "pool_gradient" : "pool");
  constexpr size_t kSize = kBackward ? 2 : 1;  // the place of `kernel_size`
  const cl_int2 size = pair_of(call[kSize]);
  Pooling pool{.image = plane_of(call.tensor(kSize - 1)),
               .pooled = plane_of(kBackward ? call.tensor(0) : call.result()),
               .extent = size,
               .stride = call[kSize + 1].count > 0 ? pair_of(call[kSize + 1]) : size,
               .padding = pair_of(call[kSize + 2]),
               .dilation = kMaximum ? pair_of(call[kSize + 3]) : cl_int2{{1, 1}},
               .divisor = kMaximum ? 0 : narrow(call[kSize + 5].integer),
               .counts_padding = kMaximum ? 0 : narrow(call[kSize + 4].integer)};
  for (size_t d = 0; d < 2; ++d) {
    pool.extent.s[d] = ((size.s[d] - 1) * pool.dilation.s[d]) + 1;
  }
  Location places;
  if (kMaximum) {
    places = kBackward ? call.input(7) : locate(call.result(1).address);
  }
  const PinionTensor result = call.result();
  kernel.launch(call.queue, items(result.count), result.address, places, call.input(0),
                result.count, pool);
}

}  // namespace

void add_pooling(Operators& operators) {
  operators.insert(operators.end(),
                   {entry<pooling<true, false>>("aten::max_pool2d_with_indices", kFloat, 0),
                    entry<pooling<true, true>>("aten::max_pool2d_with_indices_backward", kFloat, 0),
                    entry<pooling<false, false>>("aten::avg_pool2d", kFloat, 0),
                    entry<pooling<false, true>>("aten::avg_pool2d_backward", kFloat, 0)});
}

}  // namespace pinion::drivers::opencl::operators
