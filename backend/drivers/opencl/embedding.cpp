// The embedding extension.
#include <bit>
#include <cmath>
#include <string>

#include "batch.cl.h"
#include "batch.h"
#include "embedding.cl.h"
#include "embedding_initializer.h.h"
#include "functions.h"
#include "halves.cl.h"
#include "hash_layout.h.h"
#include "lanes.cl.h"
#include "lanes.h"

namespace pinion::drivers::opencl {
namespace {

// embedding.cl numbers the rules in the same way.
static_assert(PINION_STEP_SGD == 0 && PINION_STEP_ROW_WISE_ADAGRAD == 2 && PINION_STEP_ADAM == 3);

// The columns that one work-item sums on a CPU.
constexpr uint64_t kCpuBlock = 128;

Program& embedding_program() {
  static auto& program =
      *new Program("embedding",
                   {"#pragma OPENCL FP_CONTRACT OFF\n", embedded::lanes_cl, embedded::halves_cl,
                    embedded::batch_cl, embedded::hash_layout_h, embedded::embedding_initializer_h,
                    embedded::embedding_cl},
                   std::string("-DCHUNK=").append(std::to_string(PINION_POOL_CHUNK)) +
                       " -DCPU_BLOCK=" + std::to_string(kCpuBlock));
  return program;
}

// These are embedding.cl's Pool, Copy, Find and Step. `places` are in the order that those have.
struct PoolJob {
  uint64_t width;
  uint64_t row_count;
  uint64_t row_stride;
  uint64_t out_stride;
  uint64_t bags;
  int64_t type;
  uint64_t shift;
  uint64_t places[7];
};

struct CopyJob {
  uint64_t row_count;
  uint64_t row_stride;
  uint64_t out_stride;
  Lanes lanes;
  uint64_t unit;
  uint64_t places[3];
};

struct FindJob {
  uint64_t bucket_count;
  uint64_t row_count;
  uint64_t places[4];
};

struct StepJob {
  PinionType type;
  PinionStepRule rule;
  float rate;
  float decay;
  float eps;
  float share1;
  float share2;
  uint32_t rounding_seed;
  Lanes lanes;
  uint64_t places[5];
};

void check_rows(PinionType type, uint64_t width) {
  if (type != PINION_TYPE_FLOAT32 && type != PINION_TYPE_FLOAT16 && type != PINION_TYPE_BFLOAT16) {
    throw Failure(PINION_UNSUPPORTED, "no embedding kernel takes this type");
  }
  if (width == 0) {
    throw Failure(PINION_UNSUPPORTED, "no embedding kernel takes rows without columns");
  }
}

PinionStatus pool_many(int32_t device, PinionStream* stream, const PinionEmbeddingPools* batch) {
  return on_stream(device, stream, [&](const Queue& queue) {
    static Kernel& copy_rows = embedding_program().kernel("copy_rows");
    static Kernel& sum_chunks = embedding_program().kernel("sum_chunks");
    static Kernel& sum_bags = embedding_program().kernel("sum_bags");
    const std::span pools(batch->requests, batch->count);
    for (const PinionEmbeddingPool* pool : pools) {
      check_rows(pool->type, pool->width);
    }
    const auto out_stride = [&](const PinionEmbeddingPool& pool) {
      return batch->out_stride != 0 ? batch->out_stride : pool.width;
    };
    launch_batch(queue, copy_rows, pools, [&](const PinionEmbeddingPool& pool, Places& place) {
      if (pool.offsets != nullptr) {
        return std::pair(uint64_t{0}, CopyJob());
      }
      const uint64_t bytes = pool.type == PINION_TYPE_FLOAT32 ? 4 : 2;
      const uint32_t unit =
          widest_unit(bits_of(pool.table) | bits_of(pool.out) |
                      ((pool.width | pool.row_stride | out_stride(pool)) * bytes));
      const Lanes lanes = lanes_for(queue.device, pool.width * bytes / unit);
      return std::pair(pool.bags << lanes.shift,
                       CopyJob{pool.row_count,
                               pool.row_stride * bytes,
                               out_stride(pool) * bytes,
                               lanes,
                               unit,
                               {place(for_reading(unless_empty(pool.table, pool.row_count))),
                                place(for_reading(pool.rows)), place(pool.out)}});
    });
    for (Kernel* kernel : {&sum_chunks, &sum_bags}) {
      launch_batch(queue, *kernel, pools, [&](const PinionEmbeddingPool& pool, Places& place) {
        const bool may_be_long = pool.count > PINION_POOL_CHUNK;
        if (pool.offsets == nullptr || (kernel == &sum_chunks && !may_be_long)) {
          return std::pair(uint64_t{0}, PoolJob());
        }
        const uint64_t block = queue.device.is_cpu ? kCpuBlock : 1;
        const uint64_t shift = std::countr_zero(std::bit_ceil((pool.width + block - 1) / block));
        const uint64_t rows =
            kernel == &sum_bags ? pool.bags : 2 * ((pool.count / PINION_POOL_CHUNK) + 1);
        return std::pair(rows << shift,
                         PoolJob{pool.width,
                                 pool.row_count,
                                 pool.row_stride,
                                 out_stride(pool),
                                 pool.bags,
                                 pool.type,
                                 shift,
                                 {place(for_reading(unless_empty(pool.table, pool.row_count))),
                                  place(for_reading(unless_empty(pool.rows, pool.count))),
                                  place(for_reading(pool.offsets)),
                                  place(for_reading(unless_empty(pool.weights, pool.count))),
                                  place(may_be_long ? pool.scratch : nullptr), place(pool.divisors),
                                  place(pool.out)}});
      });
    }
  });
}

PinionStatus pool_rows(int32_t device, PinionStream* stream, const PinionEmbeddingPool* pool) {
  const PinionEmbeddingPools batch{sizeof(batch), &pool, 1, 0};
  return pool_many(device, stream, &batch);
}

StepJob job_of(const PinionEmbeddingStep& step, const Device& device, Places& place) {
  return {.type = step.type,
          .rule = step.rule,
          .rate = static_cast<float>(step.learning_rate),
          .decay = static_cast<float>(step.decay),
          .eps = static_cast<float>(step.eps),
          .share1 = static_cast<float>(1 - step.beta1),
          .share2 = static_cast<float>(1 - step.beta2),
          .rounding_seed = step.struct_size >= sizeof(step) ? step.rounding_seed : 0,
          .lanes = lanes_for(device, step.width),
          .places = {place(for_reading(step.gradient)), place(for_reading(step.rows)),
                     place(step.weight), place(step.squares), place(step.averages)}};
}

PinionStatus step_many(int32_t device, PinionStream* stream, const PinionEmbeddingSteps* batch) {
  return on_stream(device, stream, [&](const Queue& queue) {
    static Kernel& add_mean_squares = embedding_program().kernel("add_mean_squares");
    static Kernel& update = embedding_program().kernel("step_rows");
    const std::span steps(batch->requests, batch->count);
    for (const PinionEmbeddingStep* step : steps) {
      check_rows(step->type, step->width);
    }
    const PinionStepRule rule = steps[0]->rule;
    if (rule < PINION_STEP_SGD || rule > PINION_STEP_ADAM) {
      throw Failure(PINION_UNSUPPORTED, "no embedding kernel has this rule");
    }
    if (rule == PINION_STEP_ROW_WISE_ADAGRAD) {
      launch_batch(queue, add_mean_squares, steps,
                   [&](const PinionEmbeddingStep& step, Places& place) {
                     return std::pair(step.count, job_of(step, queue.device, place));
                   });
    }
    launch_batch(queue, update, steps, [&](const PinionEmbeddingStep& step, Places& place) {
      const StepJob job = job_of(step, queue.device, place);
      return std::pair(step.count << job.lanes.shift, job);
    });
  });
}

PinionStatus step_rows(int32_t device, PinionStream* stream, const PinionEmbeddingStep* step) {
  const PinionEmbeddingSteps batch{sizeof(batch), &step, 1};
  return step_many(device, stream, &batch);
}

PinionStatus find_many(int32_t device, PinionStream* stream, const PinionEmbeddingFinds* batch) {
  return on_stream(device, stream, [&](const Queue& queue) {
    static Kernel& kernel = embedding_program().kernel("find_rows");
    const std::span lookups(batch->requests, batch->count);
    launch_batch(queue, kernel, lookups, [](const PinionHashLookup& lookup, Places& place) {
      return std::pair(
          lookup.count,
          FindJob{lookup.bucket_count,
                  lookup.row_count,
                  {place(for_reading(lookup.table)), place(for_reading(lookup.queries)),
                   place(for_reading(lookup.valid)), place(lookup.rows)}});
    });
  });
}

PinionStatus initialize_rows(int32_t device, PinionStream* stream,
                             const PinionEmbeddingInitialize* request) {
  return on_stream(device, stream, [&](const Queue& queue) {
    static Kernel& kernel = embedding_program().kernel("initialize_rows");
    check_rows(request->type, request->width);
    // Only a tiny scale gives subnormal numbers, which a device may flush to zero.
    if (!queue.device.has_exact_division ||
        (request->scale != 0 && std::abs(request->scale) < 0x1p-60F) ||
        std::fpclassify(request->shift) == FP_SUBNORMAL) {
      throw Failure(PINION_UNSUPPORTED, "this device may not draw the CPU's numbers");
    }
    const Lanes lanes = lanes_for(queue.device, request->width);
    kernel.launch(queue, lanes.grid(request->count), request->type, request->uniform, request->seed,
                  request->scale, request->shift, lanes, for_reading(request->keys), request->count,
                  request->out);
  });
}

PinionStatus expand_rows(int32_t device, PinionStream* stream,
                         const PinionEmbeddingExpand* expand) {
  return on_stream(device, stream, [&](const Queue& queue) {
    static Kernel& kernel = embedding_program().kernel("expand_rows");
    check_rows(expand->type, expand->width);
    if (expand->bits != 8 && expand->bits != 4) {
      throw Failure(PINION_UNSUPPORTED, "no embedding kernel takes this number of bits");
    }
    const Lanes lanes = lanes_for(queue.device, expand->width);
    const uint64_t row_bytes = PINION_QUANTIZED_ROW_BYTES(expand->width, expand->bits);
    kernel.launch(queue, lanes.grid(expand->count), expand->type, expand->bits, lanes,
                  for_reading(unless_empty(expand->table, expand->row_count)), expand->row_count,
                  row_bytes, for_reading(expand->rows), expand->count, expand->fill, expand->out);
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

}  // namespace pinion::drivers::opencl
