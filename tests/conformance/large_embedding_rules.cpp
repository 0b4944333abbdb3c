// The embedding extension with many bags, long bags, wide rows, and weights of more than 4 GiB.
#include <map>

#include "tests/conformance/embedding_model.h"
#include "tests/conformance/sparse.h"

namespace pinion::conformance {
namespace {

// In floats: their bytes pass 32 bits first, and then their indices do.
constexpr std::array kFarElements{k32Bits / 8, k32Bits / 4, k32Bits};

enum class Bags : uint8_t { kNone, kOneForEach, kOneMean };

struct SparsePool {
  Bags bags;
  uint64_t count = 1;  // of positions, of which all but the landmarks are skipped
  uint64_t last_row = 2;
  uint64_t width = 1;
  uint64_t stride = 1;
};

void check_sparse_pool(const SparsePool& shape, const std::string& promise) {
  const auto function = driver().embedding_extension().pool;
  skip_unless(function != nullptr, "the driver has no pool");
  const bool mean = shape.bags == Bags::kOneMean;
  const uint64_t bags = mean ? 1 : shape.count;
  const std::vector<uint64_t> positions = landmarks(shape.count);
  Sparse<float> table((shape.last_row * shape.stride) + shape.width);
  Sparse<int64_t> rows(shape.count, -1);
  Sparse<int64_t> offsets(bags + 1);
  Sparse<float> scratch(2 * ((shape.count / PINION_POOL_CHUNK) + 1) * shape.width);
  Sparse<float> divisors(1);
  Sparse<float> out(bags * shape.width);
  std::map<uint64_t, float> expected;
  uint64_t offsets_set = 0;
  for (const uint64_t position : positions) {
    const uint64_t row = shape.last_row - (position % 2);
    rows.set(position, static_cast<int64_t>(row));
    for (const uint64_t column : landmarks(shape.width)) {
      const float value = mark((row * shape.stride) + column);
      table.set((row * shape.stride) + column, value);
      expected[(mean ? 0 : position * shape.width) + column] +=
          value / (mean ? positions.size() : 1);
    }
    if (shape.bags == Bags::kOneForEach) {  // the bags between landmarks are empty
      offsets.set_all(offsets_set, position + 1, static_cast<int64_t>(position));
      offsets_set = position + 1;
    }
  }
  offsets.set(0, 0);
  offsets.set(bags, static_cast<int64_t>(shape.count));
  for (const auto& [index, value] : expected) {
    out.await(index, value);
  }
  if (mean) {
    divisors.await(0, static_cast<float>(positions.size()));
  }
  run_or_skip("pool", function,
              {.struct_size = sizeof(PinionEmbeddingPool),
               .type = PINION_TYPE_FLOAT32,
               .width = shape.width,
               .table = table.at(),
               .row_count = shape.last_row + 1,
               .row_stride = shape.stride,
               .rows = rows.at(),
               .count = shape.count,
               .offsets = shape.bags != Bags::kNone ? offsets.at() : nullptr,
               .weights = nullptr,
               .divisors = mean ? divisors.at() : nullptr,
               .scratch = shape.bags != Bags::kNone ? scratch.at() : nullptr,
               .out = out.at(),
               .bags = bags});
  EXPECT_TRUE(out.as_awaited()) << rule("pool " + promise);
  EXPECT_TRUE(divisors.as_awaited()) << rule("pool " + promise);
}

TEST(Large, PoolOfFarRows) {
  const std::string promise = "takes rows, strides and offsets past 32 bits";
  for (const uint64_t far : kFarElements) {
    for (const Bags bags : {Bags::kNone, Bags::kOneForEach}) {
      check_sparse_pool({.bags = bags, .count = 2, .last_row = 1, .width = 3, .stride = far + 5},
                        promise);
      check_sparse_pool(
          {.bags = bags, .count = 2, .last_row = 65537, .width = 4, .stride = far / 65536},
          promise);
      check_sparse_pool({.bags = bags, .count = 2, .last_row = far + 5}, promise);
    }
  }
  if (exhaustive()) {
    check_sparse_pool({.bags = Bags::kNone, .count = 65538, .width = 16384, .stride = 16384},
                      promise);
  }
}

TEST(Large, PoolOfManyBags) {
  const std::string promise = "takes any number of bags";
  check_sparse_pool({.bags = Bags::kOneForEach, .count = scaled(kPastWarps, kPastThreads)},
                    promise);
  check_sparse_pool({.bags = Bags::kNone, .count = scaled(kPastSmallBlocks, kPastThreads)},
                    promise);
}

// Even the quick length is more than 65,535 chunks.
TEST(Large, PoolOfALongBag) {
  check_sparse_pool({.bags = Bags::kOneMean, .count = scaled(kPastSmallBlocks, kPastThreads)},
                    "takes bags of any length");
}

TEST(Large, PoolOfWideRows) {
  const std::string promise = "takes rows of any width";
  const uint64_t quick = scaled(kPastBlocks, kPastThreads);
  check_sparse_pool({.bags = Bags::kOneMean, .width = quick, .stride = quick}, promise);
  const uint64_t wide = scaled(kPastSmallBlocks, kPastThreads);
  check_sparse_pool({.bags = Bags::kNone, .width = wide, .stride = wide}, promise);
}

// With `chosen` empty, every row takes the step. The gradient is zero but at its landmarks.
void check_sparse_step(PinionStepRule step_rule, uint64_t row_count, uint64_t width,
                       const std::vector<int64_t>& chosen, const std::string& promise) {
  SCOPED_TRACE(testing::Message() << "rule " << step_rule << ", " << row_count << " rows of "
                                  << width);
  const auto function = driver().embedding_extension().step;
  skip_unless(function != nullptr, "the driver has no step");
  PinionEmbeddingStep step = step_of(PINION_TYPE_FLOAT32, step_rule, row_count, width,
                                     chosen.empty() ? row_count : chosen.size());
  const bool row_wise = step_rule == PINION_STEP_ROW_WISE_ADAGRAD;
  const bool has_squares = step_rule != PINION_STEP_SGD;
  const bool has_averages = step_rule == PINION_STEP_ADAM;
  Sparse<float> weight(row_count * width);
  Sparse<float> squares(has_squares ? row_count * (row_wise ? 1 : width) : 1);
  Sparse<float> averages(has_averages ? row_count * width : 1);
  Sparse<float> gradient(step.count * width, 0);
  Sparse<int64_t> rows(chosen.size() + 1);
  for (const uint64_t i : landmarks(step.count)) {
    const uint64_t row = chosen.empty() ? i : chosen[i];
    if (!chosen.empty()) {
      rows.set(i, chosen[i]);
    }
    const auto gradient_at = [&](uint64_t column) { return 100.0 * mark((i * width) + column); };
    double row_square = 2;
    for (const uint64_t column : landmarks(width)) {
      row_square += gradient_at(column) * gradient_at(column) / static_cast<double>(width);
    }
    for (const uint64_t column : landmarks(width)) {
      const uint64_t element = (row * width) + column;
      double value = -3;
      double square = row_wise ? row_square : 2;
      double average = 1;
      step_element(step, gradient_at(column), value, square, average);
      gradient.set((i * width) + column, static_cast<float>(gradient_at(column)));
      weight.await(element, static_cast<float>(value), -3);
      if (has_squares) {
        squares.await(row_wise ? row : element, static_cast<float>(square), 2);
      }
      if (has_averages) {
        averages.await(element, static_cast<float>(average), 1);
      }
    }
  }
  step.weight = weight.at();
  step.squares = has_squares ? squares.at() : nullptr;
  step.averages = has_averages ? averages.at() : nullptr;
  step.rows = chosen.empty() ? nullptr : rows.at();
  step.gradient = gradient.at();
  run_or_skip("step", function, step);
  for (const Sparse<float>* operand : {&weight, &squares, &averages}) {
    EXPECT_TRUE(operand->as_awaited()) << rule("step " + promise);
  }
}

TEST(Large, StepOfFarRows) {
  const std::string promise = "takes rows and offsets past 32 bits";
  for (const uint64_t far : kFarElements) {
    const auto last = static_cast<int64_t>(far) + 5;
    check_sparse_step(PINION_STEP_SGD, last + 1, 1, {last, 5}, promise);
    for (const PinionStepRule step_rule : {PINION_STEP_ROW_WISE_ADAGRAD, PINION_STEP_ADAM}) {
      check_sparse_step(step_rule, (last / 4) + 1, 4, {last / 4, 1}, promise);
    }
  }
}

TEST(Large, StepOfManyRows) {
  const std::string promise = "takes any number of rows";
  check_sparse_step(PINION_STEP_SGD, scaled(kPastWarps, kPastThreads), 1, {}, promise);
  check_sparse_step(PINION_STEP_ROW_WISE_ADAGRAD, scaled(kPastBlocks, kPastThreads), 1, {},
                    promise);
}

TEST(Large, StepOfWideRows) {
  const std::string promise = "takes rows of any width";
  check_sparse_step(PINION_STEP_SGD, 2, scaled(kPastSmallBlocks, kPastThreads), {1}, promise);
  check_sparse_step(PINION_STEP_ROW_WISE_ADAGRAD, 2, scaled(kPastBlocks, kPastThreads), {1},
                    promise);
}

}  // namespace
}  // namespace pinion::conformance
