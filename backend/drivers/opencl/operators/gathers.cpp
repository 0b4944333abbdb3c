// The operators that read elements chosen by index.
#include <span>

#include "../lanes.h"
#include "elementwise.h"
#include "indices.h"
#include "programs.h"
#include "tensors.h"

namespace pinion::drivers::opencl::operators {
namespace {

// Each result element is read from `from`, at the same position plus `index * stride` elements.
void launch_gather(const Call& call, const PinionTensor& from, const PinionTensor& index,
                   uint64_t stride) {
  static Kernel& kernel = integer_program().kernel("gather");
  const PinionTensor result = call.result();
  const Walk walk = walk_over(result, {&result, &from, &index});
  const Lanes lanes = lanes_for(call.queue.device, walk.dimensions[0].size);
  kernel.launch(call.queue, lanes.grid(walk.rows()), result.address, for_reading(from.address),
                for_reading(index.address), stride, walk, walk.rows(), lanes,
                element_bytes(result.type));
}

void gather_along_dim(const Call& call, const PinionTensor& index) {
  const PinionTensor self = call.tensor(0);
  const int64_t dim = call[1].integer;
  check_indices(call, index, 0, self.sizes[dim]);
  launch_gather(call, first_slice(self, dim), index, self.strides[dim]);
}

void gather(const Call& call) {
  gather_along_dim(call, call.tensor(2));
}

void index_select(const Call& call) {
  gather_along_dim(call, shifted(call.tensor(2), call[1].integer));
}

// The indices are first summed into offsets. In the result, their dimensions take the place of the
// indexed ones if those are adjacent, and else come first.
void index_by_tensors(const Call& call) {
  const PinionTensor self = call.tensor(0);
  const std::span indices(call[1].items, call[1].count);
  const auto is_indexed = [&](size_t d) {
    return d < indices.size() && indices[d].kind == PINION_VALUE_TENSOR;
  };
  PinionTensor offsets{};
  uint32_t place = 0;
  uint32_t index_rank = 0;
  for (uint32_t d = 0; d < self.rank; ++d) {
    if (!is_indexed(d)) {
      continue;
    }
    const PinionTensor& index = *indices[d].tensor;
    check_indices(call, index, -static_cast<int64_t>(self.sizes[d]), self.sizes[d]);
    const bool first = offsets.address == nullptr;
    if (first) {
      offsets = call.temporary(PINION_TYPE_INT64, index);
      index_rank = index.rank;
      place = d;
    } else if (!is_indexed(d - 1)) {
      place = 0;
    }
    compute(call, "add_offset", offsets, first ? value_of(0) : value_of(offsets), index,
            self.sizes[d], self.strides[d]);
  }
  if (offsets.address == nullptr) {
    decline("no index is a tensor");
  }

  PinionTensor from =
      call.result();  // its strides are those of the dimensions that are not indexed
  from.address = self.address;
  uint32_t next = 0;
  for (uint32_t d = 0; d < from.rank; ++d) {
    while (is_indexed(next)) {
      ++next;
    }
    const bool kept = (d < place || d >= place + index_rank) && next < self.rank;
    from.strides[d] = kept ? self.strides[next++] : 0;
  }
  launch_gather(call, from, shifted(offsets, index_rank > 0 ? place : 0), 1);
}

}  // namespace

void add_gathers(Operators& operators) {
  operators.push_back(entry<gather>("aten::gather", kAll));
  operators.push_back(entry<index_select>("aten::index_select", kAll));
  operators.push_back(entry<index_by_tensors>("aten::index.Tensor", kAll));
}

}  // namespace pinion::drivers::opencl::operators
