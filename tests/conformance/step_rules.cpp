// The embedding extension's step.
#include <numeric>

#include "tests/conformance/embedding_model.h"
#include "tests/conformance/trial.h"

namespace pinion::conformance {
namespace {

constexpr uint64_t kWeightRows = 9;
constexpr const char* kNoStep = "the driver does none of these calls of step";

// Far more than float loses on numbers of this size, and far less than float16 does.
constexpr double kStepSlack = 1e-5;

// No `rows` means all of them. Returns false if the driver declines.
bool check_step(Setting setting, PinionType type, PinionStepRule step_rule, uint64_t width,
                const std::vector<int64_t>& rows) {
  SCOPED_TRACE(testing::Message() << "rule " << step_rule << ", width " << width);
  const Format& format = format_of(type);
  const bool row_wise = step_rule == PINION_STEP_ROW_WISE_ADAGRAD;
  PinionEmbeddingStep step =
      step_of(type, step_rule, kWeightRows, width, rows.empty() ? kWeightRows : rows.size());
  Reals gradient = random_reals(format, step.count * width, 1);
  std::fill_n(&gradient[width], width, 0);  // such a row still decays
  Reals weight = random_reals(format, kWeightRows * width, 2);
  Reals squares = random_reals(kFloat, row_wise ? kWeightRows : weight.size(), 3, 0);
  Reals averages = random_reals(kFloat, weight.size(), 4);

  Trial trial("step", setting);
  uint8_t* weight_at = trial.output(format.elements(weight), format.bytes);
  uint8_t* squares_at = trial.output(kFloat.elements(squares), sizeof(float));
  uint8_t* averages_at = trial.output(kFloat.elements(averages), sizeof(float));
  step.weight = weight_at;
  step.squares = step_rule != PINION_STEP_SGD ? squares_at : nullptr;
  step.averages = step_rule == PINION_STEP_ADAM ? averages_at : nullptr;
  step.rows = trial.input(rows);
  step.gradient = trial.input(format.elements(gradient), format.bytes);
  if (!trial.run(step, driver().embedding_extension().step)) {
    return false;
  }

  Reals slack(weight.size());
  Reals square_slack(squares.size());
  for (uint64_t i = 0; i < step.count; ++i) {
    const uint64_t row = rows.empty() ? i : rows[i];
    const double* own = &gradient[i * width];
    if (row_wise) {
      squares[row] += std::inner_product(own, own + width, own, 0.0) / static_cast<double>(width);
    }
    for (uint64_t column = 0; column < width; ++column) {
      const uint64_t element = (row * width) + column;
      const uint64_t square = row_wise ? row : element;
      step_element(step, own[column], weight[element], squares[square], averages[element]);
      slack[element] = square_slack[square] = kStepSlack;
    }
  }
  EXPECT_TRUE(near(format, trial.result(weight_at), weight, slack))
      << trial.rule("updates its rows by its rule, rounds them to nearest, and changes no other");
  EXPECT_TRUE(near(kFloat, trial.result(squares_at), squares, square_slack))
      << trial.rule("updates `squares` in float");
  EXPECT_TRUE(near(kFloat, trial.result(averages_at), averages, slack))
      << trial.rule("updates `averages` in float");
  return true;
}

void check_step_rule(PinionStepRule step_rule) {
  bool handled = false;
  for (const PinionType type : kEmbeddingTypes) {
    handled |= check_step(Setting::kUnaligned, type, step_rule, 8, {kWeightRows - 1, 3, 0, 4});
    handled |= check_step(Setting::kAligned, type, step_rule, 1, {});
    handled |= check_step(Setting::kAligned, type, step_rule, 35, {});
    handled |= check_step(Setting::kAligned, type, step_rule, 1030, {5, 2});
  }
  skip_unless(handled, kNoStep);
}

// With the rule that has the most operands, among those that the driver takes.
void check_step_in(Setting setting) {
  bool handled = false;
  for (PinionStepRule step_rule = PINION_STEP_ADAM; !handled && step_rule >= 0; --step_rule) {
    handled = check_step(setting, PINION_TYPE_FLOAT32, step_rule, 12, {7, 1, 2});
  }
  skip_unless(handled, kNoStep);
}

TEST(Embedding, StepBySgd) {
  check_step_rule(PINION_STEP_SGD);
}

TEST(Embedding, StepByAdagrad) {
  check_step_rule(PINION_STEP_ADAGRAD);
}

TEST(Embedding, StepByRowWiseAdagrad) {
  check_step_rule(PINION_STEP_ROW_WISE_ADAGRAD);
}

TEST(Embedding, StepByAdam) {
  check_step_rule(PINION_STEP_ADAM);
}

// Each element gains three eighths of a last place.
bool check_stochastic_step(PinionType type, double start, double last_place) {
  constexpr uint64_t kWidth = 100;
  constexpr uint32_t kSeed = 77;
  const Format& format = format_of(type);
  PinionEmbeddingStep step = step_of(type, PINION_STEP_SGD, kWeightRows, kWidth, 2);
  step.learning_rate = -last_place * 3 / 8;
  step.decay = 1;
  step.rounding_seed = kSeed;
  const std::vector<int64_t> rows{7, 2};
  Reals weight(kWeightRows * kWidth, start);
  Trial trial("step", Setting::kAligned);
  uint8_t* weight_at = trial.output(format.elements(weight), format.bytes);
  step.weight = weight_at;
  step.rows = trial.input(rows);
  step.gradient = trial.input(format.elements(Reals(2 * kWidth, 1)), format.bytes);
  if (!trial.run(step, driver().embedding_extension().step)) {
    return false;
  }
  for (const int64_t row : rows) {
    for (uint32_t element = row * kWidth; element < (row + 1) * kWidth; ++element) {
      uint32_t noise = (element * 0x9E3779B9U) + (kSeed * 0x7F4A7C15U);
      noise = (noise ^ (noise >> 16U)) * 0x85EBCA6BU;
      noise = (noise ^ (noise >> 13U)) * 0xC2B2AE35U;
      weight[element] += noise >> 29U >= 5 ? last_place : 0;
    }
  }
  EXPECT_EQ(format.values(trial.result(weight_at)), weight)
      << trial.rule("rounds stochastically with a `rounding_seed`");
  return true;
}

TEST(Embedding, StepRoundsStochastically) {
  skip_unless(api().abi_minor >= 2, "`rounding_seed` is from version 1.2");
  bool handled = check_stochastic_step(PINION_TYPE_BFLOAT16, 1, 0x1p-7);
  handled |= check_stochastic_step(PINION_TYPE_FLOAT16, 1, 0x1p-10);
  handled |= check_stochastic_step(PINION_TYPE_FLOAT16, 0x1p-20, 0x1p-24);
  skip_unless(handled, kNoStep);
}

TEST(Embedding, StepDeclinesAnUnknownTypeOrRule) {
  skip_unless(driver().embedding_extension().step != nullptr, kNoStep);
  for (PinionEmbeddingStep step : {step_of(kNoSuchKind, PINION_STEP_ADAM, 1, 1, 1),
                                   step_of(PINION_TYPE_FLOAT32, kNoSuchKind, 1, 1, 1)}) {
    Trial trial("step", Setting::kAligned);
    const std::vector<float> ones(2, 1);
    step.weight = trial.output(ones);
    step.squares = trial.output(ones);
    step.averages = trial.output(ones);
    step.gradient = trial.input(ones);
    EXPECT_FALSE(trial.run(step, driver().embedding_extension().step))
        << trial.rule("declines a type or a rule that it does not know");
  }
}

TEST(Embedding, StepInStreamOrder) {
  check_step_in(Setting::kInStreamOrder);
}

TEST(Embedding, StepWithoutAStream) {
  check_step_in(Setting::kWithoutStream);
}

TEST(Large, StepAtFarOffsets) {
  check_step_in(Setting::kFarOffsets);
}

}  // namespace
}  // namespace pinion::conformance
