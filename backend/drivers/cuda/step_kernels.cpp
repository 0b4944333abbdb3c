// The optimizer steps of the embedding extension. One kernel applies a gradient that it is given,
// or one that it sums, so that the two give the same bits.
#include <sort_pairs.h>

#include <algorithm>
#include <bit>
#include <span>
#include <vector>

#include "backend/drivers/cuda/batch.h"
#include "backend/drivers/cuda/functions.h"
#include "backend/drivers/cuda/row_parts.h"

namespace pinion::drivers::cuda {
namespace {

// Reads and writes rows by kWide columns, whatever their width and alignment.
struct RowAccess {
  uint64_t width;
  bool is_wide;  // whether each access can be one

  template <class Element>
  [[nodiscard]] PINION_HOST_DEVICE Columns<Element> load(const Element* row,
                                                         uint64_t column) const {
    if (is_wide) {
      return *reinterpret_cast<const Columns<Element>*>(row + column);
    }
    Columns<Element> columns{};
    for (uint32_t i = 0; i < kWide; ++i) {
      columns.elements[i] = column + i < width ? row[column + i] : Element();
    }
    return columns;
  }

  template <class Element>
  PINION_HOST_DEVICE void store(Element* row, uint64_t column, Columns<Element> columns) const {
    if (is_wide) {
      *reinterpret_cast<Columns<Element>*>(row + column) = columns;
      return;
    }
    for (uint32_t i = 0; i < kWide; ++i) {
      column + i < width ? void(row[column + i] = columns.elements[i]) : void();
    }
  }
};

template <class Element>
RowAccess access_of(const PinionEmbeddingStep& step, uint64_t gradient_stride) {
  const uint64_t state = step.rule != PINION_STEP_ROW_WISE_ADAGRAD
                             ? bits_of(step.squares) | bits_of(step.averages)
                             : 0;
  const uint64_t starts = ((bits_of(step.weight) | bits_of(step.gradient)) / sizeof(Element)) |
                          (state / sizeof(float)) | step.width | gradient_stride;
  return {step.width, starts % kWide == 0};
}

template <class Element>
struct GivenGradient {
  const int64_t* rows;
  const Element* gradient;
  uint64_t count;
  RowAccess access;

  [[nodiscard]] PINION_HOST_DEVICE int64_t row_at(uint64_t i) const {
    return i >= count ? -1 : rows != nullptr ? rows[i] : static_cast<int64_t>(i);
  }

  [[nodiscard]] PINION_HOST_DEVICE Columns<Element> load(uint64_t i, uint64_t column) const {
    return access.load(gradient + (i * access.width), column);
  }
};

// One position's part of its row's gradient.
struct alignas(sizeof(uint64_t)) Term {
  uint32_t bag;
  float factor;
};

// The positions of a lookup, sorted by row. A run of one row that is longer than kWindow is summed
// beforehand, in chunks, so that no thread of the step has much more to do than the others.
template <class Element>
struct SummedGradient {
  static constexpr uint64_t kWindow = 32;

  // As embedding::scratch_rows(), but for windows.
  static uint64_t partial_rows(uint64_t positions) { return 2 * ((positions / kWindow) + 1); }

  const uint32_t* keys;  // first_key + the row, or + row_count for a position that is skipped
  const Term* terms;
  const Element* gradient;
  Columns<float>* partials;
  uint64_t stride;
  uint32_t count;
  uint32_t first_key;
  uint32_t row_count;
  RowAccess access;

  [[nodiscard]] PINION_HOST_DEVICE bool has(uint64_t i, uint32_t key) const {
    return i < count && keys[i] == key;
  }

  // Only the first position of a run stands for its row.
  [[nodiscard]] PINION_HOST_DEVICE int64_t row_at(uint64_t i) const {
    const bool is_first = i < count && !has(i - 1, keys[i]) && keys[i] - first_key < row_count;
    return is_first ? keys[i] - first_key : int64_t{-1};
  }

  [[nodiscard]] PINION_HOST_DEVICE Columns<float>& partial(uint64_t chunk, uint64_t first,
                                                           uint64_t column) const {
    const uint64_t row = (2 * (chunk / kWindow)) + (chunk == first ? 1 : 0);
    return partials[(row * ((access.width + kWide - 1) / kWide)) + (column / kWide)];
  }

  template <uint32_t kInFlight>
  [[nodiscard]] PINION_HOST_DEVICE Columns<float> sum_chunk(uint64_t chunk, uint64_t column) const {
    const uint32_t key = keys[chunk];
    const auto addend = [&](uint64_t i) {
      const uint64_t position = chunk + i < count ? chunk + i : chunk;
      const Term term = terms[position];
      const bool is_in = keys[position] == key && chunk + i < count;
      return Addend{is_in ? term.bag : int64_t{-1}, term.factor, is_in && i + 1 < kChunk};
    };
    return sum_rows<kInFlight, kWide>(
        addend, [&](int64_t bag) { return access.load(gradient + (bag * stride), column); });
  }

  [[nodiscard]] PINION_HOST_DEVICE Columns<float> sum_partials(uint64_t first,
                                                               uint64_t column) const {
    const uint32_t key = keys[first];
    const auto addend = [&](uint64_t i) {
      const uint64_t chunk = first + (i * kChunk);
      const bool is_in = keys[chunk < count ? chunk : first] == key && chunk < count;
      return Addend{is_in ? static_cast<int64_t>(chunk) : -1, 1, is_in};
    };
    return sum_rows<kFewInFlight, kWide>(
        addend, [&](int64_t chunk) { return partial(chunk, first, column); });
  }

  [[nodiscard]] PINION_HOST_DEVICE Columns<Element> load(uint64_t first, uint64_t column) const {
    const Columns<float> sums = has(first + kWindow, keys[first])
                                    ? sum_partials(first, column)
                                    : sum_chunk<kFewInFlight>(first, column);
    Columns<Element> result;
    for (uint32_t i = 0; i < kWide; ++i) {
      result.elements[i] = narrow<Element>(sums.elements[i]);
    }
    return result;
  }
};

// Of a window's two partial sums, the odd one is for a long run that starts in it, and so holds its
// last position. The even one is for a run that holds its first, and started earlier.
template <class Element>
struct SumLongRuns {
  static constexpr uint64_t kWindow = SummedGradient<Element>::kWindow;

  SummedGradient<Element> sorted;
  RowThreads threads{0};

  PINION_HOST_DEVICE void operator()(uint64_t item) const {
    const bool starts_here = threads.row_of(item) % 2 == 1;
    const uint64_t window = threads.row_of(item) / 2 * kWindow;
    const uint64_t held = window + (starts_here ? kWindow - 1 : 0);
    if (threads.thread_of(item) >= threads.used || held >= sorted.count) {
      return;
    }
    const uint32_t key = sorted.keys[held];
    if (key - sorted.first_key >= sorted.row_count || sorted.has(window - 1, key) == starts_here ||
        !sorted.has(starts_here ? held + 1 : window + kWindow - 1 - kChunk, key)) {
      return;
    }
    const uint64_t first = partition_point(starts_here ? window : 0, held,
                                           [&](uint64_t i) { return sorted.keys[i] < key; });
    const uint64_t chunk = window + ((first - window) % kChunk);
    if (chunk < window + kWindow && sorted.has(starts_here ? chunk + kWindow : chunk, key)) {
      const uint64_t column = threads.thread_of(item) * kWide;
      sorted.partial(chunk, first, column) =
          sorted.template sum_chunk<kManyInFlight>(chunk, column);
    }
  }
};

// Up to a warp of threads takes a row.
template <class Element, PinionStepRule kRule, class Gradient>
struct StepRows {
  static constexpr bool kRowWise = kRule == PINION_STEP_ROW_WISE_ADAGRAD;

  struct Prepared {
    // This lane's share of the row's new sum of squares. The first lane's includes the old sum, so
    // that no lane reads that while it is written.
    float shared = 0;
    int64_t row = -1;           // also if the lane has no columns
    Columns<Element> gradient;  // of the lane's first columns
  };

  embedding::Stepper<Element, kRule> stepper;
  Gradient gradients;
  RowThreads lanes{0};

  [[nodiscard]] PINION_HOST_DEVICE uint64_t width() const { return gradients.access.width; }

  [[nodiscard]] PINION_HOST_DEVICE Prepared prepare(uint64_t warp, uint32_t lane) const {
    const uint64_t i = lanes.row_of((warp * kWarpLanes) + lane);
    const uint64_t first = lanes.thread_of(lane) * kWide;
    Prepared own{0, first < width() ? gradients.row_at(i) : -1, {}};
    if (own.row < 0) {
      return own;
    }
    const float old_sum = kRowWise && first == 0 ? stepper.squares[own.row] : 0;
    const uint64_t end = kRowWise ? width() : first + 1;
    for (uint64_t column = first; column < end; column += kWide << lanes.shift) {
      const Columns<Element> gradient = gradients.load(i, column);
      own.gradient = column == first ? gradient : own.gradient;
      for (const Element element : gradient.elements) {
        own.shared += widen(element) * widen(element);
      }
    }
    own.shared = (own.shared / static_cast<float>(width())) + old_sum;
    return own;
  }

  template <class From>
  PINION_HOST_DEVICE void finish(uint64_t warp, uint32_t lane, const Prepared& own,
                                 [[maybe_unused]] const From& from) const {
    const uint64_t first = lanes.thread_of(lane) * kWide;
    float sum = 0;
    if constexpr (kRowWise) {
      for (uint32_t other = lanes.used; other > 0; --other) {
        sum += from(lane - lanes.thread_of(lane) + other - 1);
      }
    }
    if (own.row < 0) {
      return;
    }
    if (kRowWise && first == 0) {
      stepper.squares[own.row] = sum;
    }
    const uint64_t i = lanes.row_of((warp * kWarpLanes) + lane);
    for (uint64_t column = first; column < width(); column += kWide << lanes.shift) {
      update(own.row * width(), column, column == first ? own.gradient : gradients.load(i, column),
             kRowWise ? stepper.row_scale(sum) : 1);
    }
  }

  // On copies in registers, so that each tensor takes one load and one store.
  PINION_HOST_DEVICE void update(uint64_t start, uint64_t column, Columns<Element> gradient,
                                 float scale) const {
    constexpr bool kHasAverages = kRule == PINION_STEP_ADAM;
    constexpr bool kHasSquares = kHasAverages || kRule == PINION_STEP_ADAGRAD;
    const RowAccess& access = gradients.access;
    Columns<Element> weight = access.load(stepper.weight + start, column);
    auto squares = kHasSquares ? access.load(stepper.squares + start, column) : Columns<float>();
    auto averages = kHasAverages ? access.load(stepper.averages + start, column) : Columns<float>();
    embedding::Stepper<Element, kRule> local = stepper;
    local.weight = weight.elements;
    local.squares = squares.elements;
    local.averages = averages.elements;
    PINION_UNROLL
    for (uint32_t i = 0; i < kWide; ++i) {
      local.update(i, start + column + i, scale * widen(gradient.elements[i]));
    }
    access.store(stepper.weight + start, column, weight);
    kHasSquares ? access.store(stepper.squares + start, column, squares) : void();
    kHasAverages ? access.store(stepper.averages + start, column, averages) : void();
  }
};

// Gives each position its key and its term, in the order of the lookup.
struct ListTerms {
  const int64_t* rows;
  const int64_t* offsets;
  const float* weights;
  const float* bag_factors;  // of a mean
  uint32_t* keys;
  Term* terms;
  uint32_t bags;
  uint32_t first_key;
  uint32_t row_count;

  PINION_HOST_DEVICE void operator()(uint64_t i) const {
    const auto is_before = [&](uint64_t bag) {
      return static_cast<uint64_t>(offsets[bag + 1]) <= i;
    };
    const uint64_t bag = offsets != nullptr ? partition_point(0, bags - 1, is_before) : i;
    const uint64_t row = rows[i];
    keys[i] = first_key + (row < row_count ? static_cast<uint32_t>(row) : row_count);
    terms[i] = {static_cast<uint32_t>(bag), weights != nullptr       ? weights[i]
                                            : bag_factors != nullptr ? bag_factors[bag]
                                                                     : 1};
  }
};

// A few threads would take long over a long bag, so a warp counts each bag's rows.
struct WeighMeans {
  struct Prepared {
    uint32_t shared = 0;
  };

  const int64_t* rows;
  const int64_t* offsets;
  float* bag_factors;
  uint64_t row_count;

  [[nodiscard]] PINION_HOST_DEVICE Prepared prepare(uint64_t bag, uint32_t lane) const {
    Prepared found;
    for (int64_t i = offsets[bag] + lane; i < offsets[bag + 1]; i += kWarpLanes) {
      found.shared += static_cast<uint64_t>(rows[i]) < row_count ? 1 : 0;
    }
    return found;
  }

  template <class From>
  PINION_HOST_DEVICE void finish(uint64_t bag, uint32_t lane, Prepared /*own*/,
                                 const From& from) const {
    uint32_t found = 0;
    for (uint32_t other = 0; other < kWarpLanes; ++other) {
      found += from(other);
    }
    if (lane == 0) {
      bag_factors[bag] = 1 / static_cast<float>(found);
    }
  }
};

using Requests = std::span<const PinionEmbeddingStep* const>;

// gradient_of(i) is that of request i.
template <class Element, class GradientOf>
void launch_steps(cudaStream_t queue, Requests requests, const GradientOf& gradient_of) {
  embedding::with_rule(requests[0]->rule, [&](auto rule) {
    using Kernel = StepRows<Element, decltype(rule)::value, decltype(gradient_of(0))>;
    Batch<Kernel, true> batch(queue);
    for (size_t i = 0; i < requests.size(); ++i) {
      const PinionEmbeddingStep& step = *requests[i];
      const RowThreads lanes(std::min<uint64_t>((step.width + kWide - 1) / kWide, kWarpLanes));
      batch.add((lanes.items(step.count) + kWarpLanes - 1) / kWarpLanes,
                {decltype(Kernel::stepper)(step), gradient_of(i), lanes});
    }
    batch.launch();
  });
}

template <class Body>
PinionStatus for_steps(int32_t device, PinionStream* stream, Requests requests, const Body& body) {
  return for_element(device, stream, requests[0]->type, [&](cudaStream_t queue, auto element) {
    if (!embedding::with_rule(requests[0]->rule, [](auto) {})) {
      throw Failure(PINION_UNSUPPORTED, "no embedding kernel has this rule");
    }
    body(queue, element);
  });
}

// Hands out aligned parts of the scratch. Without any, it only adds up their sizes.
class Scratch {
 public:
  explicit Scratch(void* start) : start_(static_cast<std::byte*>(start)) {}

  template <class T>
  T* take(uint64_t count) {
    const uint64_t first = used_;
    used_ += ((count * sizeof(T)) + PINION_ALIGNMENT - 1) / PINION_ALIGNMENT * PINION_ALIGNMENT;
    return start_ != nullptr ? reinterpret_cast<T*>(start_ + first) : nullptr;
  }

  [[nodiscard]] uint64_t used() const { return used_; }

 private:
  std::byte* start_;
  uint64_t used_ = 0;
};

// All tables share one sort, in which each has a range of the keys, and so of the positions.
template <class Element>
void launch_fused(cudaStream_t queue, const PinionEmbeddingFusedSteps& steps) {
  const Requests requests(steps.requests, steps.count);
  uint64_t positions = 0;
  uint64_t key_count = 0;
  uint64_t bags = 0;
  uint64_t partial_count = 0;
  const auto quads = [](const PinionEmbeddingStep* step) {
    return (step->width + kWide - 1) / kWide;
  };
  for (const PinionEmbeddingStep* step : requests) {
    positions += step->count;
    key_count += step->row_count + 1;
    bags += step->offsets != nullptr ? step->bags : 0;
    partial_count += SummedGradient<Element>::partial_rows(step->count) * quads(step);
  }
  if (std::max(positions, bags) > INT32_MAX || key_count > UINT32_MAX) {
    throw Failure(PINION_UNSUPPORTED, "the rows or positions of this step need more than 32 bits");
  }
  Scratch scratch(steps.scratch);
  auto* keys = scratch.take<uint32_t>(positions);
  auto* sorted_keys = scratch.take<uint32_t>(positions);
  auto* terms = scratch.take<Term>(positions);
  auto* sorted_terms = scratch.take<Term>(positions);
  auto* bag_factors = scratch.take<float>(bags);
  auto* partials = scratch.take<Columns<float>>(partial_count);
  size_t sort_bytes = 0;
  const auto sort = [&](void* memory) {
    check(sort_pairs(memory, sort_bytes, keys, sorted_keys, reinterpret_cast<uint64_t*>(terms),
                     reinterpret_cast<uint64_t*>(sorted_terms), static_cast<int>(positions),
                     static_cast<int>(std::bit_width(key_count)), queue),
          "sorting rows");
  };
  sort(nullptr);
  void* sort_memory = scratch.take<std::byte>(sort_bytes);
  if (steps.scratch == nullptr) {
    *steps.scratch_bytes = scratch.used();
    return;
  }

  std::vector<ListTerms> lists;
  std::vector<SummedGradient<Element>> gradients;
  Batch<WeighMeans, true> means(queue);
  for (uint32_t start = 0, first_key = 0; const PinionEmbeddingStep* step : requests) {
    const auto count = static_cast<uint32_t>(step->count);
    const auto row_count = static_cast<uint32_t>(step->row_count);
    const bool is_mean = step->mean != 0 && step->offsets != nullptr;
    means.add(is_mean ? step->bags : 0, {step->rows, step->offsets, bag_factors, row_count});
    lists.push_back({step->rows, step->offsets, static_cast<const float*>(step->weights),
                     is_mean ? bag_factors : nullptr, keys + start, terms + start,
                     static_cast<uint32_t>(step->bags), first_key, row_count});
    gradients.push_back({sorted_keys + start, sorted_terms + start,
                         static_cast<const Element*>(step->gradient), partials,
                         step->gradient_stride, count, first_key, row_count,
                         access_of<Element>(*step, step->gradient_stride)});
    start += count;
    first_key += row_count + 1;
    bag_factors += is_mean ? step->bags : 0;
    partials += SummedGradient<Element>::partial_rows(count) * quads(step);
  }
  means.launch();
  Batch<ListTerms> listing(queue);
  for (size_t i = 0; i < requests.size(); ++i) {
    listing.add(requests[i]->count, lists[i]);
  }
  listing.launch();
  sort(sort_memory);
  Batch<SumLongRuns<Element>> long_runs(queue);
  for (size_t i = 0; i < requests.size(); ++i) {
    const RowThreads threads(quads(requests[i]));
    long_runs.add(threads.items(SummedGradient<Element>::partial_rows(requests[i]->count)),
                  {gradients[i], threads});
  }
  long_runs.launch();
  launch_steps<Element>(queue, requests, [&](size_t i) { return gradients[i]; });
}

PinionStatus step_many(int32_t device, PinionStream* stream, const PinionEmbeddingSteps* steps) {
  const Requests requests(steps->requests, steps->count);
  return for_steps(device, stream, requests, [&](cudaStream_t queue, auto element) {
    using Element = decltype(element);
    launch_steps<Element>(queue, requests, [&](size_t i) {
      const PinionEmbeddingStep& step = *requests[i];
      return GivenGradient<Element>{step.rows, static_cast<const Element*>(step.gradient),
                                    step.count, access_of<Element>(step, 0)};
    });
  });
}

}  // namespace

void add_step_kernels(PinionEmbeddingExtension& extension) {
  extension.step_many = step_many;
  extension.step = [](int32_t device, PinionStream* stream, const PinionEmbeddingStep* step) {
    const PinionEmbeddingSteps steps{sizeof(steps), &step, 1};
    return step_many(device, stream, &steps);
  };
  extension.fused_step_many = [](int32_t device, PinionStream* stream,
                                 const PinionEmbeddingFusedSteps* steps) {
    return for_steps(
        device, stream, {steps->requests, steps->count},
        [&](cudaStream_t queue, auto element) { launch_fused<decltype(element)>(queue, *steps); });
  };
}

}  // namespace pinion::drivers::cuda
