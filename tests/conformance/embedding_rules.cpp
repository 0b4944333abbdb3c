// The embedding extension, against the CPU's kernels.
#include <pinion/embedding_extension.h>
#include <pinion/threads.hpp>

#include <cmath>
#include <random>
#include <vector>

#include "backend/embedding/cpu_kernels.h"
#include "backend/embedding/rules.h"
#include "tests/conformance/subject.h"

namespace pinion::conformance {
namespace {

class Embedding : public testing::TestWithParam<PinionType> {
 protected:
  static constexpr uint64_t kRows = 40;

  static Bytes random_numbers(PinionType type, uint64_t count, uint32_t seed, float least = -1) {
    std::mt19937 random(seed);
    Bytes bytes;
    embedding::with_element(type, [&]<class Element>(Element) {
      std::vector<Element> elements(count);
      for (Element& element : elements) {
        element =
            embedding::narrow<Element>(std::uniform_real_distribution<float>(least, 1)(random));
      }
      bytes = as_bytes(elements);
    });
    return bytes;
  }

  // A device may fuse a multiplication and an addition, and so round differently.
  static testing::AssertionResult near(PinionType type, const Bytes& actual,
                                       const Bytes& expected) {
    testing::AssertionResult result = testing::AssertionSuccess();
    embedding::with_element(type, [&]<class Element>(Element) {
      const float tolerance = sizeof(Element) == 2 ? 0.008F : 1e-4F;
      for (size_t i = 0; result && i < expected.size() / sizeof(Element); ++i) {
        const float found = embedding::widen(reinterpret_cast<const Element*>(actual.data())[i]);
        const float wanted = embedding::widen(reinterpret_cast<const Element*>(expected.data())[i]);
        if (!(std::abs(found - wanted) <= tolerance * (1 + std::abs(wanted)))) {
          result = testing::AssertionFailure()
                   << "element " << i << " is " << found << ", not " << wanted;
        }
      }
    });
    return result;
  }

  // Returns false if the driver declines.
  template <class Function, class Request>
  bool run(Function function, const Request& request) const {
    const bool handled =
        function != nullptr &&
        driver().handled(function(device(), stream.handle(), &request), "embedding");
    finish(stream);
    return handled;
  }

  enum class Pooling : uint8_t { kCopy, kSum, kWeighted, kMean };

  [[nodiscard]] bool check_pool(Pooling pooling, uint64_t width, uint64_t stride) const {
    const PinionType type = GetParam();
    const std::vector<int64_t> offsets{2, 2, 3, 259, 300, 557, 1400, 1400, 1657};
    std::vector<int64_t> rows(offsets.back());
    for (size_t i = 0; i < rows.size(); ++i) {
      rows[i] = static_cast<int64_t>(i * 7 % (kRows + 2)) - 1;  // -1 and kRows are skipped
    }
    const uint64_t bags = pooling == Pooling::kCopy ? rows.size() : offsets.size() - 1;
    const Bytes table = random_numbers(type, (kRows * stride) + width, 1);
    const Bytes weights = random_numbers(PINION_TYPE_FLOAT32, rows.size(), 2);
    Bytes out = random_numbers(type, (bags + 1) * width, 3);
    Bytes divisors = random_numbers(PINION_TYPE_FLOAT32, bags, 4);
    Bytes scratch =
        random_numbers(PINION_TYPE_FLOAT32, embedding::scratch_rows(rows.size()) * width, 5);
    const auto request = [&](const void* table, const int64_t* rows_at, const int64_t* offsets,
                             const void* weights, void* divisors, void* scratch, void* out) {
      return PinionEmbeddingPool{.struct_size = sizeof(PinionEmbeddingPool),
                                 .type = type,
                                 .width = width,
                                 .table = table,
                                 .row_count = kRows,
                                 .row_stride = stride,
                                 .rows = rows_at,
                                 .count = rows.size(),
                                 .offsets = pooling != Pooling::kCopy ? offsets : nullptr,
                                 .weights = pooling == Pooling::kWeighted ? weights : nullptr,
                                 .divisors = pooling == Pooling::kMean ? divisors : nullptr,
                                 .scratch = pooling != Pooling::kCopy ? scratch : nullptr,
                                 .out = out,
                                 .bags = bags};
    };
    const auto upload = [](const auto& contents) { return Buffer(PINION_MEMORY_DEVICE, contents); };
    const Buffer own_out = upload(out);
    const Buffer own_divisors = upload(divisors);
    if (!run(
            driver().embedding_extension().pool,
            request(upload(table).at(), upload(rows).at<int64_t>(), upload(offsets).at<int64_t>(),
                    upload(weights).at(), own_divisors.at(), upload(scratch).at(), own_out.at()))) {
      return false;
    }
    embedding::cpu_pool(request(table.data(), rows.data(), offsets.data(), weights.data(),
                                divisors.data(), scratch.data(), out.data()),
                        kCallingThread);
    EXPECT_TRUE(near(type, own_out.read(), out)) << rule("pool sums the rows of each bag");
    EXPECT_TRUE(same(own_divisors.read(), divisors)) << rule("a mean counts only the rows in it");
    return true;
  }

  [[nodiscard]] bool check_step(PinionStepRule step_rule, uint64_t width, bool every_row) const {
    const PinionType type = GetParam();
    const std::vector<int64_t> rows{0, 3, 4, kRows - 1};
    const uint64_t count = every_row ? kRows : rows.size();
    const Bytes gradient = random_numbers(type, count * width, 1);
    Bytes weight = random_numbers(type, kRows * width, 2);
    Bytes squares = random_numbers(PINION_TYPE_FLOAT32, kRows * width, 3, 0);
    Bytes averages = random_numbers(PINION_TYPE_FLOAT32, kRows * width, 4);
    const auto request = [&](void* weight, void* squares, void* averages, const int64_t* rows,
                             const void* gradient) {
      return PinionEmbeddingStep{.struct_size = sizeof(PinionEmbeddingStep),
                                 .type = type,
                                 .rule = step_rule,
                                 .width = width,
                                 .weight = weight,
                                 .row_count = kRows,
                                 .squares = step_rule != PINION_STEP_SGD ? squares : nullptr,
                                 .averages = step_rule == PINION_STEP_ADAM ? averages : nullptr,
                                 .rows = every_row ? nullptr : rows,
                                 .gradient = gradient,
                                 .count = count,
                                 .learning_rate = 0.3,
                                 .decay = 0.9,
                                 .eps = 0.1,
                                 .beta1 = 0.6,
                                 .beta2 = 0.8};
    };
    const auto upload = [](const auto& contents) { return Buffer(PINION_MEMORY_DEVICE, contents); };
    const Buffer own_weight = upload(weight);
    const Buffer own_squares = upload(squares);
    const Buffer own_averages = upload(averages);
    if (!run(driver().embedding_extension().step,
             request(own_weight.at(), own_squares.at(), own_averages.at(),
                     upload(rows).at<int64_t>(), upload(gradient).at()))) {
      return false;
    }
    embedding::cpu_step(
        request(weight.data(), squares.data(), averages.data(), rows.data(), gradient.data()),
        kCallingThread);
    EXPECT_TRUE(near(type, own_weight.read(), weight))
        << rule("step updates its rows, and no other");
    EXPECT_TRUE(near(PINION_TYPE_FLOAT32, own_squares.read(), squares))
        << rule("step updates `squares`");
    EXPECT_TRUE(near(PINION_TYPE_FLOAT32, own_averages.read(), averages))
        << rule("step updates `averages`");
    return true;
  }

  const Stream& stream = runtime().device(device()).stream(Device::kDefaultStream);
};

TEST_P(Embedding, PoolGivesTheCpusSums) {
  bool handled = false;
  for (const Pooling pooling :
       {Pooling::kCopy, Pooling::kSum, Pooling::kWeighted, Pooling::kMean}) {
    for (const auto& [width, stride] : {std::pair(1, 1), {8, 0}, {12, 13}, {36, 40}}) {
      handled |= check_pool(pooling, width, stride);
    }
  }
  if (!handled) {
    GTEST_SKIP() << "the driver does not pool this type";
  }
}

TEST_P(Embedding, StepGivesTheCpusRowsAndState) {
  bool handled = false;
  for (PinionStepRule step_rule = PINION_STEP_SGD; step_rule <= PINION_STEP_ADAM; ++step_rule) {
    handled |= check_step(step_rule, 3, true);
    handled |= check_step(step_rule, 70, false);
  }
  if (!handled) {
    GTEST_SKIP() << "the driver does not step this type";
  }
}

INSTANTIATE_TEST_SUITE_P(Types, Embedding,
                         testing::Values(PINION_TYPE_FLOAT32, PINION_TYPE_FLOAT16,
                                         PINION_TYPE_BFLOAT16));

}  // namespace
}  // namespace pinion::conformance
