// Matrix products. CLBlast's kernels are made for GPUs, so a CPU has the driver's own.
#include "products.h"

#include <utility>

#include "elementwise.h"
#include "products.cl.h"
#include "programs.h"
#include "tensors.h"

namespace pinion::drivers::opencl::operators {
namespace {

// These are as in products.cl.
constexpr uint32_t kTileRows = 8;
constexpr uint32_t kTileColumns = 32;

struct Factor {
  uint64_t lines;
  uint64_t batch_stride;
  uint64_t panel_stride;
  uint64_t line_stride;
  uint64_t term_stride;
};

struct Tiling {
  Factor a;
  Factor b;
  uint64_t count;
  uint64_t depth;
  std::array<uint64_t, 3> strides;
  float alpha;
  float beta;
};

Program& product_program() {
  static auto& program = *new Program("products", {embedded::products_cl});
  return program;
}

PinionTensor transposed(PinionTensor matrices) {
  std::swap(matrices.sizes[1], matrices.sizes[2]);
  std::swap(matrices.strides[1], matrices.strides[2]);
  return matrices;
}

uint64_t panels_of(uint64_t lines, uint64_t width) {
  return (lines + width - 1) / width;
}

// A batch that repeats one matrix is packed once.
uint64_t distinct(const PinionTensor& matrices) {
  return matrices.strides[0] == 0 ? 1 : matrices.sizes[0];
}

// The rows of `matrices` as the kernel reads them, and where they are.
std::pair<Factor, Location> as_factor(const Call& call, const PinionTensor& matrices,
                                      uint32_t width, bool packs) {
  static Kernel& pack = product_program().kernel("pack");
  const uint64_t batch = matrices.strides[0];
  const uint64_t line = matrices.strides[1];
  const Factor given{matrices.sizes[1], batch, line * width, line, matrices.strides[2]};
  if (!packs) {
    return {given, for_reading(matrices.address)};
  }
  const uint64_t depth = matrices.sizes[2];
  const uint64_t panels = panels_of(given.lines, width);
  const uint64_t count = distinct(matrices) * panels;
  const Location packed = locate(call.scratch(count * depth * width * sizeof(float)));
  pack.launch(call.queue, items(count), packed, for_reading(matrices.address), given, count, depth,
              width);
  return {{given.lines, batch == 0 ? 0 : panels * depth * width, depth * width, 1, width}, packed};
}

// About as many cycles as the tiles take, and the elements that must be moved one by one.
uint64_t cost_of(const PinionTensor& result, const PinionTensor& b) {
  const uint64_t tiles = result.sizes[0] * panels_of(result.sizes[1], kTileRows) *
                         panels_of(result.sizes[2], kTileColumns);
  const uint64_t packing = distinct(b) * b.sizes[1] * b.sizes[2];
  return (tiles * b.sizes[1] * kTileRows) + (b.strides[2] == 1 ? packing / 2 : packing * 3) +
         (result.strides[2] == 1 ? 0 : result.count * 3);
}

void multiply_on_cpu(const Call& call, const Product& product) {
  static Kernel& kernel = product_program().kernel("multiply");
  if (product.beta != 0 && product.result.address != product.addend.address) {
    compute(call, "copy", product.result, product.addend);
  }
  const bool flips = cost_of(transposed(product.result), transposed(product.a)) <
                     cost_of(product.result, product.b);
  const PinionTensor result = flips ? transposed(product.result) : product.result;
  const PinionTensor rows = flips ? transposed(product.b) : product.a;
  const auto [a, a_at] = as_factor(call, rows, kTileRows, /*packs=*/rows.strides[2] != 1);
  const auto [b, b_at] =
      as_factor(call, flips ? product.a : transposed(product.b), kTileColumns, /*packs=*/true);
  const Tiling job{
      .a = a,
      .b = b,
      .count = result.sizes[0] * panels_of(a.lines, kTileRows) * panels_of(b.lines, kTileColumns),
      .depth = rows.sizes[2],
      .strides = {result.strides[0], result.strides[1], result.strides[2]},
      .alpha = product.alpha,
      .beta = product.beta};
  kernel.launch(call.queue, items(job.count), result.address, a_at, b_at, job);
}

// With an addend, the arguments are those of addmm.
template <bool kAdds>
void multiply(const Call& call) {
  const auto batched = [](const PinionTensor& tensor) { return shifted(tensor, 3 - tensor.rank); };
  Product product{batched(call.result()), batched(call.tensor(kAdds ? 1 : 0)),
                  batched(call.tensor(kAdds ? 2 : 1))};
  if (kAdds) {
    product.alpha = static_cast<float>(call[4].real);
    product.beta = static_cast<float>(call[3].real);
    product.addend = batched(call.tensor(0));
  }
  if (product.alpha == 0) {
    decline("with alpha = 0 the CPU ignores NaN in the matrices");
  }
  if (call.queue.device.is_cpu && !always_uses_clblast()) {
    multiply_on_cpu(call, product);
    return;
  }
#ifdef PINION_HAS_CLBLAST
  multiply_with_clblast(call, product);
#else
  decline("the driver was built without CLBlast");
#endif
}

}  // namespace

void add_products(Operators& operators) {
  operators.push_back(entry<multiply<false>>("aten::mm", kFloat));
  operators.push_back(entry<multiply<false>>("aten::bmm", kFloat));
  operators.push_back(entry<multiply<true>>("aten::addmm", kFloat));
}

}  // namespace pinion::drivers::opencl::operators
