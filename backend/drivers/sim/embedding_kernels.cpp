// The `sim` driver's embedding extension: the CPU's kernels, on checked addresses and a stream's
// thread.
#include <pinion/threads.hpp>

#include "backend/drivers/sim/kernels.h"
#include "backend/drivers/sim/resolver.h"
#include "backend/embedding/cpu_kernels.h"
#include "backend/embedding/cpu_quantized.h"
#include "backend/embedding/rules.h"
#include "backend/hash/cpu_kernels.h"

namespace pinion::drivers {
namespace {

size_t element_size(PinionType type) {
  size_t size = 0;
  if (!embedding::with_element(type, [&](auto element) { size = sizeof(element); })) {
    throw Failure(PINION_UNSUPPORTED, "no embedding kernel takes this type");
  }
  return size;
}

template <class Batch>
auto copies_of(const Batch& batch) {
  std::vector<std::remove_cvref_t<decltype(**batch.requests)>> copies;
  for (const auto* request : std::span(batch.requests, batch.count)) {
    copies.push_back(*request);
  }
  return copies;
}

PinionStatus pool_many(int32_t device, PinionStream* stream, const PinionEmbeddingPools* batch) {
  return Call::run(device, [&] {
    Resolver memory(device);
    std::vector<PinionEmbeddingPool> pools = copies_of(*batch);
    for (PinionEmbeddingPool& real : pools) {
      const size_t size = element_size(real.type);
      const uint64_t out_stride = batch->out_stride != 0 ? batch->out_stride : real.width;
      memory.bytes(real.table, extent_of_rows(real.row_count, real.row_stride, real.width) * size);
      memory.array(real.rows, real.count);
      memory.array(real.offsets, real.bags + 1);
      memory.bytes(real.weights, real.count * sizeof(float));
      memory.bytes(real.divisors, real.bags * sizeof(float));
      memory.bytes(real.scratch, embedding::scratch_rows(real.count) * real.width * sizeof(float));
      memory.bytes(real.out, extent_of_rows(real.bags, out_stride, real.width) * size);
    }
    submit(stream, [pools, memory, out_stride = batch->out_stride] {
      embedding::cpu_pool(pools, out_stride, kCallingThread);
    });
  });
}

PinionStatus pool_rows(int32_t device, PinionStream* stream, const PinionEmbeddingPool* request) {
  const PinionEmbeddingPools batch{sizeof(batch), &request, 1, 0};
  return pool_many(device, stream, &batch);
}

PinionStatus step_many(int32_t device, PinionStream* stream, const PinionEmbeddingSteps* batch) {
  return Call::run(device, [&] {
    Resolver memory(device);
    std::vector<embedding::CpuStep> steps;
    for (PinionEmbeddingStep real : copies_of(*batch)) {
      const size_t size = element_size(real.type);
      if (!embedding::with_rule(real.rule, [](auto) {})) {
        throw Failure(PINION_UNSUPPORTED, "no embedding kernel has this rule");
      }
      const size_t elements = real.row_count * real.width;
      const bool row_wise = real.rule == PINION_STEP_ROW_WISE_ADAGRAD;
      memory.bytes(real.weight, elements * size);
      memory.bytes(real.squares, (row_wise ? real.row_count : elements) * sizeof(float));
      memory.bytes(real.averages, elements * sizeof(float));
      memory.array(real.rows, real.count);
      memory.bytes(real.gradient, real.count * real.width * size);
      steps.push_back({real});
    }
    submit(stream, [steps, memory] { embedding::cpu_step(steps, kCallingThread); });
  });
}

PinionStatus step_rows(int32_t device, PinionStream* stream, const PinionEmbeddingStep* request) {
  const PinionEmbeddingSteps batch{sizeof(batch), &request, 1};
  return step_many(device, stream, &batch);
}

PinionStatus find_many(int32_t device, PinionStream* stream, const PinionEmbeddingFinds* batch) {
  return Call::run(device, [&] {
    Resolver memory(device);
    std::vector<PinionHashLookup> lookups = copies_of(*batch);
    for (PinionHashLookup& real : lookups) {
      memory.table(real.table, real.bucket_count);
      memory.array(real.queries, real.count);
      memory.array(real.valid, real.count);
      memory.array(real.rows, real.count);
    }
    submit(stream, [lookups, memory] { hash::cpu_lookup_many(lookups, kCallingThread); });
  });
}

PinionStatus initialize_rows(int32_t device, PinionStream* stream,
                             const PinionEmbeddingInitialize* request) {
  return Call::run(device, [&] {
    PinionEmbeddingInitialize real = *request;
    Resolver memory(device);
    memory.bytes(real.out, real.count * real.width * element_size(real.type));
    memory.array(real.keys, real.count);
    const embedding::Initialize own{{real.keys, real.count},
                                    real.seed,
                                    {real.uniform != 0, real.scale, real.shift},
                                    real.type,
                                    real.width,
                                    real.out};
    submit(stream, [own, memory] { embedding::cpu_initialize(own, kCallingThread); });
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
      .expand = expand_rows,
      .initialize = initialize_rows,
      .find_many = find_many,
      .pool_many = pool_many,
      .step_many = step_many};
  return kExtension;
}

}  // namespace pinion::drivers
