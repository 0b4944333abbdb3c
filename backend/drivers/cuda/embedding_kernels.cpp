// The embedding extension. Neighbouring threads take neighbouring columns of a row, so that their
// accesses coalesce, and no kernel uses atomics, so that results repeat.
#include <pinion/embedding_extension.h>
#include <pinion/embedding_initializer.h>

#include <span>

#include "backend/drivers/cuda/batch.h"
#include "backend/drivers/cuda/find.h"
#include "backend/drivers/cuda/functions.h"
#include "backend/drivers/cuda/kernel_parts.h"
#include "backend/embedding/quantized_rows.h"
#include "backend/embedding/rules.h"

namespace pinion::drivers::cuda {
namespace {

using embedding::kChunk;
using embedding::narrow;
using embedding::widen;

constexpr uint32_t kWide = 4;

// One thread's columns of a row: kWide, if they can be one access.
template <class Element, uint32_t kCount>
struct alignas(sizeof(Element) * kCount) Columns {
  Element elements[kCount];
};

// Numbers the threads of each row from a power of two, which spares each of them a division.
struct RowThreads {
  explicit RowThreads(uint64_t count = 0) : used(count) {
    while ((uint64_t{1} << shift) < count) {
      ++shift;
    }
  }

  [[nodiscard]] uint64_t items(uint64_t rows) const { return rows << shift; }
  [[nodiscard]] PINION_HOST_DEVICE uint64_t row_of(uint64_t item) const { return item >> shift; }
  [[nodiscard]] PINION_HOST_DEVICE uint64_t thread_of(uint64_t item) const {
    return item - (row_of(item) << shift);
  }

  uint64_t used;
  uint32_t shift = 0;
};

enum class PoolStage : uint8_t { kLongChunks, kBags };

template <class Element, uint32_t kCount, PoolStage kStage>
struct PoolRows {
  using Stored = Columns<Element, kCount>;
  using Sums = Columns<float, kCount>;

  PinionEmbeddingPool pool;
  RowThreads threads{0};
  uint64_t out_stride;

  PINION_HOST_DEVICE void operator()(uint64_t item) const {
    if (const uint64_t thread = threads.thread_of(item); thread < threads.used) {
      if constexpr (kStage == PoolStage::kLongChunks) {
        sum_chunk(threads.row_of(item), thread * kCount);
      } else {
        write_bag(threads.row_of(item), thread * kCount);
      }
    }
  }

  [[nodiscard]] PINION_HOST_DEVICE Stored load(uint64_t position, uint64_t column) const {
    return *reinterpret_cast<const Stored*>(static_cast<const Element*>(pool.table) +
                                            (pool.rows[position] * pool.row_stride) + column);
  }

  [[nodiscard]] PINION_HOST_DEVICE Sums& partial(uint64_t row, uint64_t column) const {
    return *reinterpret_cast<Sums*>(static_cast<float*>(pool.scratch) + (row * pool.width) +
                                    column);
  }

  [[nodiscard]] PINION_HOST_DEVICE Sums sum(uint64_t begin, uint64_t end, uint64_t column) const {
    const auto* weights = static_cast<const float*>(pool.weights);
    Sums sums{};
    // Several rows are loaded before the first is added, so that their latencies overlap.
    constexpr uint32_t kInFlight = 4;
    for (uint64_t first = begin; first < end; first += kInFlight) {
      Stored rows[kInFlight] = {};
      float factors[kInFlight] = {};
      for (uint32_t k = 0; k < kInFlight; ++k) {
        if (first + k < end && embedding::has_row(pool, first + k)) {
          rows[k] = load(first + k, column);
          factors[k] = weights != nullptr ? weights[first + k] : 1;
        }
      }
      for (uint32_t k = 0; k < kInFlight; ++k) {
        for (uint32_t i = 0; i < kCount; ++i) {
          sums.elements[i] += factors[k] * widen(rows[k].elements[i]);
        }
      }
    }
    return sums;
  }

  // Fills a row of scratch, if a long bag has a chunk for it. An odd row is for a bag that starts
  // among its kChunk positions, and so holds the last of them. An even one is for a bag that holds
  // the first, and started earlier.
  PINION_HOST_DEVICE void sum_chunk(uint64_t row, uint64_t column) const {
    const uint64_t window = row / 2 * kChunk;
    const uint64_t held = window + (row % 2 * (kChunk - 1));
    uint64_t bag = 0;
    for (uint64_t after = pool.bags; after - bag > 1;) {
      const uint64_t middle = (bag + after) / 2;
      (static_cast<uint64_t>(pool.offsets[middle]) <= held ? bag : after) = middle;
    }
    const uint64_t first = pool.offsets[bag];
    const uint64_t last = pool.offsets[bag + 1];
    const uint64_t chunk = window + (first % kChunk);
    if (last - first > kChunk && chunk >= first && chunk < last &&
        embedding::scratch_row(chunk, first) == row) {
      partial(row, column) = sum(chunk, chunk + kChunk < last ? chunk + kChunk : last, column);
    }
  }

  PINION_HOST_DEVICE void write_bag(uint64_t bag, uint64_t column) const {
    auto& out =
        *reinterpret_cast<Stored*>(static_cast<Element*>(pool.out) + (bag * out_stride) + column);
    if (pool.offsets == nullptr) {
      out = embedding::has_row(pool, bag) ? load(bag, column) : Stored();
      return;
    }
    const uint64_t first = pool.offsets[bag];
    const uint64_t last = pool.offsets[bag + 1];
    const bool is_long = last - first > kChunk;
    Sums sums = sum(first, is_long ? first : last, column);
    for (uint64_t chunk = first; is_long && chunk < last; chunk += kChunk) {
      const Sums part = partial(embedding::scratch_row(chunk, first), column);
      for (uint32_t i = 0; i < kCount; ++i) {
        sums.elements[i] += part.elements[i];
      }
    }
    float divisor = 1;
    if (pool.divisors != nullptr) {
      divisor = static_cast<float>(embedding::mean_divisor(pool, first, last));
      if (column == 0) {
        static_cast<float*>(pool.divisors)[bag] = divisor;
      }
    }
    Stored result;
    for (uint32_t i = 0; i < kCount; ++i) {
      result.elements[i] = narrow<Element>(sums.elements[i] / divisor);
    }
    out = result;
  }
};

// Launches the pools whose threads take kCount columns.
template <class Element, uint32_t kCount>
void launch_pools(cudaStream_t queue, const PinionEmbeddingPools& pools) {
  const auto for_each_pool = [&](auto batch, const auto& rows_of) {
    for (const PinionEmbeddingPool* pool : std::span(pools.requests, pools.count)) {
      const uint64_t out_stride = pools.out_stride != 0 ? pools.out_stride : pool->width;
      const uint64_t starts = ((bits_of(pool->table) | bits_of(pool->out)) / sizeof(Element)) |
                              (bits_of(pool->scratch) / sizeof(float)) | pool->row_stride |
                              pool->width | out_stride;
      if ((starts % kWide == 0 ? kWide : 1) == kCount) {
        const RowThreads threads(pool->width / kCount);
        batch.add(threads.items(rows_of(*pool)), {*pool, threads, out_stride});
      }
    }
    batch.launch();
  };
  for_each_pool(Batch<PoolRows<Element, kCount, PoolStage::kLongChunks>>(queue),
                [](const PinionEmbeddingPool& pool) {
                  const bool may_be_long = pool.offsets != nullptr && pool.count > kChunk;
                  return may_be_long ? embedding::scratch_rows(pool.count) : 0;
                });
  for_each_pool(Batch<PoolRows<Element, kCount, PoolStage::kBags>>(queue),
                [](const PinionEmbeddingPool& pool) { return pool.bags; });
}

// A warp takes a row.
template <class Element, PinionStepRule kRule>
struct StepRow {
  static constexpr bool kRowWise = kRule == PINION_STEP_ROW_WISE_ADAGRAD;

  embedding::Stepper<Element, kRule> stepper;
  const int64_t* rows;
  const Element* gradient;
  uint64_t width;

  [[nodiscard]] PINION_HOST_DEVICE uint64_t row_of(uint64_t i) const {
    return rows != nullptr ? rows[i] : i;
  }

  // This lane's share of the row's new sum of squares. The first lane's includes the old sum, so
  // that no lane reads that while it is written.
  [[nodiscard]] PINION_HOST_DEVICE float prepare(uint64_t i, uint32_t lane) const {
    float sum = 0;
    if constexpr (kRowWise) {
      for (uint64_t column = lane; column < width; column += kWarpLanes) {
        const float element = widen(gradient[(i * width) + column]);
        sum += element * element;
      }
      sum = (sum / static_cast<float>(width)) + (lane == 0 ? stepper.squares[row_of(i)] : 0);
    }
    return sum;
  }

  template <class From>
  PINION_HOST_DEVICE void finish(uint64_t i, uint32_t lane,
                                 [[maybe_unused]] const From& from) const {
    const uint64_t row = row_of(i);
    float scale = 1;
    if constexpr (kRowWise) {
      float sum = 0;
      for (uint32_t other = kWarpLanes; other > 0; --other) {
        sum += from(other - 1);
      }
      if (lane == 0) {
        stepper.squares[row] = sum;
      }
      scale = stepper.row_scale(sum);
    }
    for (uint64_t column = lane; column < width; column += kWarpLanes) {
      const uint64_t element = (row * width) + column;
      stepper.update(element, element, scale * widen(gradient[(i * width) + column]));
    }
  }
};

template <class Body>
PinionStatus for_element(int32_t device, PinionStream* stream, PinionType type, const Body& body) {
  return on_stream(device, stream, [&](cudaStream_t queue) {
    if (!embedding::with_element(type, [&](auto element) { body(queue, element); })) {
      throw Failure(PINION_UNSUPPORTED, "no embedding kernel takes this type");
    }
  });
}

PinionStatus pool_many(int32_t device, PinionStream* stream, const PinionEmbeddingPools* pools) {
  const PinionType type = pools->requests[0]->type;
  return for_element(device, stream, type, [&](cudaStream_t queue, auto element) {
    launch_pools<decltype(element), kWide>(queue, *pools);
    launch_pools<decltype(element), 1>(queue, *pools);
  });
}

PinionStatus pool_rows(int32_t device, PinionStream* stream, const PinionEmbeddingPool* pool) {
  const PinionEmbeddingPools pools{sizeof(pools), &pool, 1, 0};
  return pool_many(device, stream, &pools);
}

template <class Element>
void launch_steps(cudaStream_t queue, const PinionEmbeddingSteps& steps) {
  const bool known = embedding::with_rule(steps.requests[0]->rule, [&](auto rule) {
    using Kernel = StepRow<Element, decltype(rule)::value>;
    Batch<Kernel, true> batch(queue);
    for (const PinionEmbeddingStep* step : std::span(steps.requests, steps.count)) {
      batch.add(step->count, {decltype(Kernel::stepper)(*step), step->rows,
                              static_cast<const Element*>(step->gradient), step->width});
    }
    batch.launch();
  });
  if (!known) {
    throw Failure(PINION_UNSUPPORTED, "no embedding kernel has this rule");
  }
}

PinionStatus step_many(int32_t device, PinionStream* stream, const PinionEmbeddingSteps* steps) {
  const PinionType type = steps->requests[0]->type;
  return for_element(device, stream, type, [&](cudaStream_t queue, auto element) {
    launch_steps<decltype(element)>(queue, *steps);
  });
}

PinionStatus step_rows(int32_t device, PinionStream* stream, const PinionEmbeddingStep* step) {
  const PinionEmbeddingSteps steps{sizeof(steps), &step, 1};
  return step_many(device, stream, &steps);
}

PinionStatus find_many(int32_t device, PinionStream* stream, const PinionEmbeddingFinds* finds) {
  return on_stream(device, stream, [&](cudaStream_t queue) {
    Batch<FindRow> batch(queue);
    for (const PinionHashLookup* lookup : std::span(finds->requests, finds->count)) {
      batch.add(lookup->count, {*lookup});
    }
    batch.launch();
  });
}

template <class Element>
struct InitializeRows {
  PinionEmbeddingInitialize request;
  RowThreads threads;

  PINION_HOST_DEVICE void operator()(uint64_t item) const {
    const uint64_t row = threads.row_of(item);
    if (const uint64_t column = threads.thread_of(item); column < threads.used) {
      const uint64_t stream = pinion_row_stream(request.keys[row], request.seed);
      const float x = pinion_initial_number(stream, column, request.uniform);
      static_cast<Element*>(request.out)[(row * request.width) + column] =
          narrow<Element>((request.scale * x) + request.shift);
    }
  }
};

PinionStatus initialize_rows(int32_t device, PinionStream* stream,
                             const PinionEmbeddingInitialize* request) {
  return for_element(device, stream, request->type, [&](cudaStream_t queue, auto element) {
    const RowThreads threads(request->width);
    launch(queue, threads.items(request->count),
           InitializeRows<decltype(element)>{*request, threads});
  });
}

// A thread reads its columns' codes in one access.
template <class Element, uint32_t kCount>
struct ExpandRows {
  PinionEmbeddingExpand expand;
  RowThreads threads;

  PINION_HOST_DEVICE void operator()(uint64_t item) const {
    if (threads.thread_of(item) >= threads.used) {
      return;
    }
    const uint64_t i = threads.row_of(item);
    const uint64_t column = threads.thread_of(item) * kCount;
    const uint8_t* codes = embedding::codes_of(expand, i);
    embedding::Affine affine{-0.0F, expand.fill};
    uint32_t word = 0;
    if (codes != nullptr) {
      const uint64_t bit = column * expand.bits;
      word = reinterpret_cast<const uint32_t*>(codes)[bit / 32] >> (bit % 32);
      affine = embedding::affine_of(codes, embedding::row_bytes_of(expand));
    }
    Columns<Element, kCount> result;
    for (uint32_t k = 0; k < kCount; ++k, word >>= expand.bits) {
      result.elements[k] =
          narrow<Element>(affine(static_cast<int32_t>(word & ((1U << expand.bits) - 1))));
    }
    *reinterpret_cast<decltype(result)*>(static_cast<Element*>(expand.out) + (i * expand.width) +
                                         column) = result;
  }
};

PinionStatus expand_rows(int32_t device, PinionStream* stream,
                         const PinionEmbeddingExpand* expand) {
  return for_element(device, stream, expand->type, [&](cudaStream_t queue, auto element) {
    if (expand->bits != 8 && expand->bits != 4) {
      throw Failure(PINION_UNSUPPORTED, "no embedding kernel takes this number of bits");
    }
    if (((bits_of(expand->out) / sizeof(element)) | expand->width) % kWide == 0) {
      const RowThreads threads(expand->width / kWide);
      launch(queue, threads.items(expand->count),
             ExpandRows<decltype(element), kWide>{*expand, threads});
    } else {
      const RowThreads threads(expand->width);
      launch(queue, threads.items(expand->count),
             ExpandRows<decltype(element), 1>{*expand, threads});
    }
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

}  // namespace pinion::drivers::cuda
