#include "reductions.h"

#include "elementwise.h"
#include "programs.h"
#include "tensors.h"

namespace pinion::drivers::opencl::operators {
namespace {

// The most elements that one work-item folds. Longer rows take several passes, which form a tree.
// So work-items never wait for each other, and a sum's error grows slowly.
constexpr uint64_t kCpuFanIn = 256;
constexpr uint64_t kGpuFanIn = 16;

// Values, and for a maximum or a minimum the position of each. Either may have no address.
struct Folded {
  PinionTensor values;
  PinionTensor places{};
};

// As in reductions.cl.
struct Pass {
  uint64_t step;
  uint64_t span;
  int32_t fold;
  PinionType type;
};

void reduce_with_places(const Call& call, Fold fold, const Folded& result, const Folded& input) {
  static const TypedKernel kKernel("reduce");
  PinionTensor row = input.values;     // what is folded into the first result
  PinionTensor starts = input.values;  // the first element of each row
  uint32_t inner = 0;                  // the row's last dimension
  for (uint32_t d = 0; d < row.rank; ++d) {
    PinionTensor& without = result.values.sizes[d] == input.values.sizes[d] ? row : starts;
    without = first_slice(without, d);
    inner = row.sizes[d] > 1 ? d : inner;
  }

  // On a GPU the parts of a row are interleaved, so that their reads coalesce.
  const bool on_cpu = call.queue.device.is_cpu;
  const uint64_t fan_in = on_cpu ? kCpuFanIn : kGpuFanIn;
  const uint64_t parts = (row.count + fan_in - 1) / fan_in;
  const uint64_t step = on_cpu ? 1 : parts;
  PinionTensor shape = starts;
  PinionTensor firsts{};  // its offsets are each part's first position in its row
  Folded target = result;
  if (parts > 1) {
    shape.sizes[inner] = firsts.sizes[inner] = parts;
    firsts.strides[inner] = on_cpu ? fan_in : 1;
    firsts.rank = shape.rank;
    target.values = call.temporary(row.type, shape);
    if (result.places.address != nullptr) {
      target.places = call.temporary(PINION_TYPE_INT64, shape);
    }
  }

  const Walk outer = walk_over(shape, {&target.values, &target.places, &starts, &firsts});
  kKernel[row.type].launch(call.queue, items(outer.count), target.values.address,
                           target.places.address, for_reading(input.values.address),
                           input.places.address, outer, walk_over(row, {&row}),
                           Pass{step, step * fan_in, static_cast<int32_t>(fold), row.type});
  if (parts > 1) {
    reduce_with_places(call, fold == Fold::kSumOfSquares ? Fold::kSum : fold, result, target);
  }
}

template <Fold kFold>
void values_of(const Call& call) {
  reduce(call, kFold, call.result(), call.tensor(0));
}

template <Fold kFold>
void places_of(const Call& call) {
  Folded result{.values = call.result(), .places = call.result()};
  result.values.address = nullptr;
  reduce_with_places(call, kFold, result, {call.tensor(0)});
}

template <Fold kFold>
void values_and_places_of(const Call& call) {
  reduce_with_places(call, kFold, {call.result(0), call.result(1)}, {call.tensor(0)});
}

void mean(const Call& call) {
  const PinionTensor result = call.result();
  reduce(call, Fold::kSum, result, call.tensor(0));
  compute(call, "aten::div.Tensor", result, result, call.tensor(0).count / result.count);
}

void vector_norm(const Call& call) {
  if (call[1].real != 2) {
    decline("only the 2-norm has a kernel");
  }
  reduce(call, Fold::kSumOfSquares, call.result(), call.tensor(0));
  compute(call, "aten::sqrt", call.result(), call.result());
}

void dot(const Call& call) {
  const PinionTensor products = call.temporary(call.given.type, call.tensor(0));
  compute(call, "aten::mul.Tensor", products, call[0], call[1]);
  reduce(call, Fold::kSum, call.result(), products);
}

}  // namespace

void reduce(const Call& call, Fold fold, const PinionTensor& result, const PinionTensor& input) {
  reduce_with_places(call, fold, {result}, {input});
}

void add_reductions(Operators& operators) {
  using enum Fold;
  constexpr uint32_t kTypes = kAll & ~kHalves;
  operators.insert(operators.end(),
                   {
                       entry<values_of<kSum>>("aten::sum.dim_IntList", kFloat | kLong),
                       entry<values_of<kMax>>("aten::amax", kTypes),
                       entry<values_of<kMin>>("aten::amin", kTypes),
                       entry<values_of<kMax>>("aten::max", kTypes),
                       entry<values_of<kMin>>("aten::min", kTypes),
                       entry<values_of<kMax>>("aten::any", kBool),
                       entry<values_of<kMax>>("aten::any.dim", kBool),
                       entry<values_of<kMax>>("aten::any.dims", kBool),
                       entry<values_of<kMin>>("aten::all", kBool),
                       entry<values_of<kMin>>("aten::all.dim", kBool),
                       entry<values_of<kMin>>("aten::all.dims", kBool),
                       entry<places_of<kMax>>("aten::argmax", kFloat | kLong),
                       entry<places_of<kMin>>("aten::argmin", kFloat | kLong),
                       entry<values_and_places_of<kMax>>("aten::max.dim", kTypes),
                       entry<values_and_places_of<kMin>>("aten::min.dim", kTypes),
                       entry<mean>("aten::mean.dim", kFloat),
                       entry<vector_norm>("aten::linalg_vector_norm", kFloat),
                       entry<dot>("aten::dot", kFloat | kLong),
                   });
}

}  // namespace pinion::drivers::opencl::operators
