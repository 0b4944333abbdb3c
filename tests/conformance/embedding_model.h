// What the rules for the embedding extension share: its arithmetic, and how results are compared.
#pragma once

#include <pinion/embedding_extension.h>

#include <cmath>
#include <random>
#include <vector>

#include "tests/conformance/numbers.h"

namespace pinion::conformance {

using Reals = std::vector<double>;

inline constexpr std::array kEmbeddingTypes{PINION_TYPE_FLOAT32, PINION_TYPE_FLOAT16,
                                            PINION_TYPE_BFLOAT16};
inline constexpr int32_t kNoSuchKind = 99;

inline Reals random_reals(const Format& format, size_t count, uint32_t seed, double least = -1) {
  std::mt19937 random(seed);
  Reals values(count);
  for (double& value : values) {
    value = static_cast<double>(format.rounded(std::uniform_real_distribution(least, 1.0)(random)));
  }
  return values;
}

// Whether each element is what some number within its slack of the expected one rounds to. So a
// device may fuse operations and divide less exactly, but must round once, and to nearest.
inline testing::AssertionResult near(const Format& format, const Bytes& elements,
                                     const Reals& expected, const Reals& slack) {
  const Reals actual = format.values(elements);
  for (size_t i = 0; i < expected.size(); ++i) {
    if (!(actual[i] >= format.rounded(expected[i] - slack[i]) &&
          actual[i] <= format.rounded(expected[i] + slack[i]))) {
      return testing::AssertionFailure()
             << format.name << " element " << i << " is " << actual[i] << ", not " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

// A step with settings that all matter, and no operands yet.
inline PinionEmbeddingStep step_of(PinionType type, PinionStepRule step_rule, uint64_t row_count,
                                   uint64_t width, uint64_t count) {
  PinionEmbeddingStep step{};
  step.struct_size = sizeof(step);
  step.type = type;
  step.rule = step_rule;
  step.width = width;
  step.row_count = row_count;
  step.count = count;
  step.learning_rate = 0.3;
  step.decay = 0.9;
  step.eps = 0.1;
  step.beta1 = 0.6;
  step.beta2 = 0.8;
  return step;
}

// Steps one element. For row-wise Adagrad, `square` is the row's, and is updated already.
inline void step_element(const PinionEmbeddingStep& step, double gradient, double& weight,
                         double& square, double& average) {
  double direction = gradient;
  if (step.rule == PINION_STEP_ADAGRAD) {
    square += gradient * gradient;
  } else if (step.rule == PINION_STEP_ADAM) {
    direction = average += (1 - step.beta1) * (gradient - average);
    square += (1 - step.beta2) * ((gradient * gradient) - square);
  }
  if (step.rule != PINION_STEP_SGD) {
    direction /= std::sqrt(square) + step.eps;
  }
  weight = (step.decay * weight) - (step.learning_rate * direction);
}

}  // namespace pinion::conformance
