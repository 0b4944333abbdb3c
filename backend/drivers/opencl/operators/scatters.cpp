// The operators that write to elements chosen by index. OpenCL 1.2 has no atomic add for floats,
// and atomics would add in a different order on each run. So the terms are sorted by target, and
// each target's terms are added in their original order, as on the CPU, until they fill a block.
#include <utility>

#include "../lanes.h"
#include "elementwise.h"
#include "indices.h"
#include "programs.h"
#include "tensors.h"

namespace pinion::drivers::opencl::operators {
namespace {

// These are as in scatters.cl.
constexpr uint64_t kTermsInPiece = 16;
constexpr uint64_t kTermBytes = 16;
constexpr uint64_t kTermsInBlock = 1024;

struct Sums {
  uint64_t count;
  uint64_t from_stride;
  uint64_t to_stride;
  PinionType type;
  int32_t levels;
};

enum class Write : uint8_t { kAdd, kReplace };

// Adds each element of `shape` in `source` to `result`, at the slice of `dim` that `index` gives.
void add_by_index(const Call& call, const PinionTensor& result, uint64_t dim,
                  const PinionTensor& shape, const PinionTensor& index, const PinionTensor& source,
                  Write write = Write::kAdd) {
  static Kernel& list_terms = integer_program().kernel("list_terms");
  static Kernel& merge_terms = integer_program().kernel("merge_terms");
  static const TypedKernel kAddBlocks("add_blocks");
  static const TypedKernel kAddTerms("add_terms");
  const PinionTensor base = first_slice(result, dim);
  const Walk walk = walk_over(shape, {&base, &source, &index});

  // A term is a whole row if one index serves it, and else one element.
  Walk::Dimension term = walk.dimensions[0];
  term.size = term.strides[2] == 0 && term.strides[0] != 0 ? term.size : 1;
  const uint64_t count = walk.count / term.size;

  const Grid pieces = items((count + kTermsInPiece - 1) / kTermsInPiece);
  void* terms = call.scratch(count * kTermBytes);
  void* spare = call.scratch(count * kTermBytes);
  list_terms.launch(call.queue, pieces, terms, count, term.size, walk, for_reading(index.address),
                    result.strides[dim]);
  for (uint64_t run = kTermsInPiece; run < count; run *= 2) {
    merge_terms.launch(call.queue, pieces, spare, terms, count, run);
    std::swap(terms, spare);
  }
  const Lanes lanes = lanes_for(call.queue.device, term.size);
  const Location from = for_reading(source.address);
  Sums sums{count, term.strides[1], term.strides[0], result.type, 0};
  void* blocks = call.scratch(2 * (count / kTermsInBlock) * term.size * sizeof(int64_t));
  for (uint64_t size = kTermsInBlock; write == Write::kAdd && size <= count && sums.levels < 2;
       size *= kTermsInBlock, ++sums.levels) {
    kAddBlocks[result.type].launch(call.queue, lanes.grid(count / size), blocks, from, terms, sums,
                                   lanes);
  }
  kAddTerms[result.type].launch(call.queue, lanes.grid(count), result.address, blocks, from, terms,
                                sums, lanes, static_cast<int32_t>(write));
}

void write_to_self(const Call& call, const PinionTensor& shape, const PinionTensor& index,
                   const PinionTensor& source, Write write) {
  const PinionTensor result = call.result();
  const int64_t dim = call[1].integer;
  check_indices(call, index, 0, result.sizes[dim]);
  if (result.address != call[0].tensor->address) {
    compute(call, "copy", result, call[0]);
  }
  add_by_index(call, result, dim, shape, index, source, write);
}

template <Write kWrite>
void scatter(const Call& call) {
  const bool is_number = call[3].kind != PINION_VALUE_TENSOR;
  const PinionTensor source = is_number ? call.temporary(call.given.type, {}) : call.tensor(3);
  if (is_number) {
    compute(call, "copy", source, call[3]);
  }
  write_to_self(call, call.tensor(2), call.tensor(2), source, kWrite);
}

void index_add(const Call& call) {
  PinionTensor source = call.tensor(3);
  if (call[4].real != 1) {
    source = call.temporary(source.type, source);
    compute(call, "aten::mul.Tensor", source, call[3], call[4]);
  }
  write_to_self(call, source, shifted(call.tensor(2), call[1].integer), source, Write::kAdd);
}

// Its tensors are contiguous, so the gradient can be seen as one row for each index.
void embedding_backward(const Call& call) {
  const PinionTensor result = call.result();
  const int64_t padding = call[3].integer;
  if (call[4].integer != 0) {
    decline("scale_grad_by_freq has no kernel");
  }
  PinionTensor index = call.tensor(1);
  check_indices(call, index, 0, result.sizes[0]);
  PinionTensor rows = result;
  rows.address = call[0].tensor->address;
  rows.sizes[0] = index.sizes[0] = index.count;
  index.rank = index.strides[0] = 1;

  compute(call, "copy", result, 0);
  add_by_index(call, result, 0, rows, index, rows);
  if (padding >= 0 && std::cmp_less(padding, result.sizes[0])) {
    compute(call, "copy", narrowed(result, 0, padding, 1), 0);
  }
}

// Pinion made the result long enough for every index, and has checked that none is negative.
void bincount(const Call& call) {
  const PinionTensor result = call.result();
  if (result.type == PINION_TYPE_FLOAT64) {
    decline("float64 weights have no kernel");
  }
  const bool weighted = call[1].kind == PINION_VALUE_TENSOR;
  const PinionTensor weights = weighted ? call.tensor(1) : call.temporary(result.type, {});
  if (!weighted) {
    compute(call, "copy", weights, 1);
  }
  compute(call, "copy", result, 0);
  add_by_index(call, result, 0, call.tensor(0), call.tensor(0), weights);
}

}  // namespace

void add_scatters(Operators& operators) {
  operators.push_back(entry<scatter<Write::kReplace>>("aten::scatter.src", kAll));
  operators.push_back(entry<scatter<Write::kReplace>>("aten::scatter.value", kAll));
  operators.push_back(entry<scatter<Write::kAdd>>("aten::scatter_add", kNumbers));
  operators.push_back(entry<index_add>("aten::index_add", kNumbers));
  operators.push_back(entry<embedding_backward>("aten::embedding_dense_backward", kReal, 0));
  operators.push_back(entry<bincount>("aten::bincount", kLong));
}

}  // namespace pinion::drivers::opencl::operators
