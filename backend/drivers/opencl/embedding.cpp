// The embedding extension.
#include <bit>
#include <string>

#include "embedding.cl.h"
#include "functions.h"
#include "halves.cl.h"
#include "kernel.h"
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
      *new Program("embedding", {embedded::lanes_cl, embedded::halves_cl, embedded::embedding_cl},
                   std::string("-DCHUNK=").append(std::to_string(PINION_POOL_CHUNK)) +
                       " -DCPU_BLOCK=" + std::to_string(kCpuBlock));
  return program;
}

// These two are embedding.cl's Pool and Step.
struct PoolNumbers {
  uint64_t width;
  uint64_t row_count;
  uint64_t row_stride;
  uint64_t bags;
  int64_t type;
};

struct StepNumbers {
  PinionType type;
  PinionStepRule rule;
  float rate;
  float decay;
  float eps;
  float share1;
  float share2;
  uint32_t rounding_seed;
};

void check_rows(PinionType type, uint64_t width) {
  if (type != PINION_TYPE_FLOAT32 && type != PINION_TYPE_FLOAT16 && type != PINION_TYPE_BFLOAT16) {
    throw Failure(PINION_UNSUPPORTED, "no embedding kernel takes this type");
  }
  if (width == 0) {
    throw Failure(PINION_UNSUPPORTED, "no embedding kernel takes rows without columns");
  }
}

void launch_row_copies(const Queue& queue, const PinionEmbeddingPool& pool) {
  static Kernel& kernel = embedding_program().kernel("copy_rows");
  const uint64_t element_bytes = pool.type == PINION_TYPE_FLOAT32 ? 4 : 2;
  const uint64_t row_bytes = pool.width * element_bytes;
  const uint64_t row_stride = pool.row_stride * element_bytes;
  const uint32_t unit =
      widest_unit(bits_of(pool.table) | bits_of(pool.out) | row_bytes | row_stride);
  const Lanes lanes = lanes_for(queue.device, row_bytes / unit);
  kernel.launch(queue, lanes.grid(pool.bags), unless_empty(pool.table, pool.row_count),
                pool.row_count, row_stride, pool.rows, pool.bags, pool.out, lanes, unit);
}

void launch_sums(const Queue& queue, const PinionEmbeddingPool& pool) {
  static Kernel& sum_chunks = embedding_program().kernel("sum_chunks");
  static Kernel& sum_bags = embedding_program().kernel("sum_bags");
  const PoolNumbers numbers{pool.width, pool.row_count, pool.row_stride, pool.bags, pool.type};
  const uint64_t block = queue.device.is_cpu ? kCpuBlock : 1;
  const auto shift =
      static_cast<uint32_t>(std::countr_zero(std::bit_ceil((pool.width + block - 1) / block)));
  const void* table = unless_empty(pool.table, pool.row_count);
  const void* rows = unless_empty(pool.rows, pool.count);
  const void* weights = unless_empty(pool.weights, pool.count);
  const void* scratch = pool.count > PINION_POOL_CHUNK ? pool.scratch : nullptr;
  if (scratch != nullptr) {
    const uint64_t scratch_rows = 2 * ((pool.count / PINION_POOL_CHUNK) + 1);
    sum_chunks.launch(queue, items(scratch_rows << shift), numbers, shift, table, rows,
                      pool.offsets, weights, scratch, scratch_rows);
  }
  sum_bags.launch(queue, items(pool.bags << shift), numbers, shift, table, rows, pool.offsets,
                  weights, scratch, pool.divisors, pool.out);
}

PinionStatus pool_rows(int32_t device, PinionStream* stream, const PinionEmbeddingPool* pool) {
  return on_stream(device, stream, [&](const Queue& queue) {
    check_rows(pool->type, pool->width);
    if (pool->offsets == nullptr) {
      launch_row_copies(queue, *pool);
    } else {
      launch_sums(queue, *pool);
    }
  });
}

PinionStatus step_rows(int32_t device, PinionStream* stream, const PinionEmbeddingStep* step) {
  return on_stream(device, stream, [&](const Queue& queue) {
    static Kernel& add_mean_squares = embedding_program().kernel("add_mean_squares");
    static Kernel& update = embedding_program().kernel("step_rows");
    check_rows(step->type, step->width);
    if (step->rule < PINION_STEP_SGD || step->rule > PINION_STEP_ADAM) {
      throw Failure(PINION_UNSUPPORTED, "no embedding kernel has this rule");
    }
    if (step->rule == PINION_STEP_ROW_WISE_ADAGRAD) {
      add_mean_squares.launch(queue, items(step->count), step->type, step->width, step->gradient,
                              step->rows, step->count, step->squares);
    }
    const StepNumbers numbers{
        .type = step->type,
        .rule = step->rule,
        .rate = static_cast<float>(step->learning_rate),
        .decay = static_cast<float>(step->decay),
        .eps = static_cast<float>(step->eps),
        .share1 = static_cast<float>(1 - step->beta1),
        .share2 = static_cast<float>(1 - step->beta2),
        .rounding_seed = step->struct_size >= sizeof(*step) ? step->rounding_seed : 0};
    const Lanes lanes = lanes_for(queue.device, step->width);
    update.launch(queue, lanes.grid(step->count), numbers, lanes, step->gradient, step->rows,
                  step->count, step->weight, step->squares, step->averages);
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
                  unless_empty(expand->table, expand->row_count), expand->row_count, row_bytes,
                  expand->rows, expand->count, expand->fill, expand->out);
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

}  // namespace pinion::drivers::opencl
