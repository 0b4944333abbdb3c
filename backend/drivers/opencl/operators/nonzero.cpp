// nonzero(), which indexing by a mask uses too.
#include <array>
#include <cmath>

#include "elementwise.h"
#include "programs.h"

namespace pinion::drivers::opencl::operators {
namespace {

// Each work-item sums the counts of all earlier pieces. There are about sqrt(n) pieces of sqrt(n)
// elements, so that costs no more than reading its own piece.
void nonzero(const Call& call) {
  static Kernel& count_nonzero = integer_program().kernel("count_nonzero");
  static Kernel& list_nonzero = integer_program().kernel("list_nonzero");
  const PinionTensor mask = call.temporary(PINION_TYPE_BOOL, call.tensor(0));
  compute(call, "aten::ne.Scalar", mask, call[0], 0);

  const auto length = static_cast<uint64_t>(std::sqrt(static_cast<double>(mask.count))) + 1;
  const uint64_t pieces = (mask.count + length - 1) / length;
  void* counts = call.scratch(pieces * sizeof(uint64_t));
  count_nonzero.launch(call.queue, items(pieces), counts, mask.address, mask.count, pieces, length);
  list_nonzero.launch(call.queue, items(pieces), call.result().address, counts, mask.address,
                      mask.count, pieces, length, mask.rank, std::to_array(mask.sizes));
}

}  // namespace

void add_nonzero(Operators& operators) {
  operators.push_back(entry<nonzero>("aten::nonzero", kAll, 0));
}

}  // namespace pinion::drivers::opencl::operators
