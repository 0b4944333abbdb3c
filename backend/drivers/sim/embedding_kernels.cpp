// The `sim` driver's embedding extension: the CPU's kernels, on checked addresses and a stream's
// thread.
#include <pinion/threads.hpp>

#include "backend/drivers/sim/kernels.h"
#include "backend/drivers/sim/resolver.h"
#include "backend/embedding/cpu_kernels.h"
#include "backend/embedding/cpu_quantized.h"
#include "backend/embedding/rules.h"

namespace pinion::drivers {
namespace {

size_t element_size(PinionType type) {
  size_t size = 0;
  if (!embedding::with_element(type, [&](auto element) { size = sizeof(element); })) {
    throw Failure(PINION_UNSUPPORTED, "no embedding kernel takes this type");
  }
  return size;
}

PinionStatus pool_rows(int32_t device, PinionStream* stream, const PinionEmbeddingPool* request) {
  return Call::run(device, [&] {
    PinionEmbeddingPool real = *request;
    const size_t size = element_size(real.type);
    Resolver memory(device);
    memory.bytes(real.table, extent_of_rows(real.row_count, real.row_stride, real.width) * size);
    memory.array(real.rows, real.count);
    memory.array(real.offsets, real.bags + 1);
    memory.bytes(real.weights, real.count * sizeof(float));
    memory.bytes(real.divisors, real.bags * sizeof(float));
    memory.bytes(real.scratch, embedding::scratch_rows(real.count) * real.width * sizeof(float));
    memory.bytes(real.out, real.bags * real.width * size);
    submit(stream, [real, memory] { embedding::cpu_pool(real, kCallingThread); });
  });
}

PinionStatus step_rows(int32_t device, PinionStream* stream, const PinionEmbeddingStep* request) {
  return Call::run(device, [&] {
    PinionEmbeddingStep real = *request;
    const size_t size = element_size(real.type);
    if (!embedding::with_rule(real.rule, [](auto) {})) {
      throw Failure(PINION_UNSUPPORTED, "no embedding kernel has this rule");
    }
    const size_t elements = real.row_count * real.width;
    const bool row_wise = real.rule == PINION_STEP_ROW_WISE_ADAGRAD;
    Resolver memory(device);
    memory.bytes(real.weight, elements * size);
    memory.bytes(real.squares, (row_wise ? real.row_count : elements) * sizeof(float));
    memory.bytes(real.averages, elements * sizeof(float));
    memory.array(real.rows, real.count);
    memory.bytes(real.gradient, real.count * real.width * size);
    submit(stream, [real, memory] { embedding::cpu_step(real, kCallingThread); });
  });
}

PinionStatus expand_rows(int32_t device, PinionStream* stream,
                         const PinionEmbeddingExpand* request) {
  return Call::run(device, [&] {
    PinionEmbeddingExpand real = *request;
    const size_t size = element_size(real.type);
    if (real.bits != 8 && real.bits != 4) {
      throw Failure(PINION_UNSUPPORTED, "no embedding kernel takes this number of bits");
    }
    Resolver memory(device);
    memory.bytes(real.table, real.row_count * PINION_QUANTIZED_ROW_BYTES(real.width, real.bits));
    memory.array(real.rows, real.count);
    memory.bytes(real.out, real.count * real.width * size);
    submit(stream, [real, memory] { embedding::cpu_expand(real, kCallingThread); });
  });
}

}  // namespace

const PinionEmbeddingExtension& embedding_extension() {
  static constexpr PinionEmbeddingExtension kExtension{
      .struct_size = sizeof(PinionEmbeddingExtension),
      .pool = pool_rows,
      .step = step_rows,
      .expand = expand_rows};
  return kExtension;
}

}  // namespace pinion::drivers
