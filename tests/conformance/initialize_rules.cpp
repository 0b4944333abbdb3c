// The embedding extension's initialize.
#include "backend/embedding/cpu_kernels.h"
#include "tests/conformance/embedding_model.h"
#include "tests/conformance/tables.h"
#include "tests/conformance/trial.h"

namespace pinion::conformance {
namespace {

constexpr const char* kNoInitialize = "the driver does none of these calls of initialize";

// Returns false if the driver declines.
bool check_initialize(Setting setting, PinionType type, uint32_t uniform, uint64_t width,
                      uint64_t count = 30,
                      const char* rule = "gives the CPU's numbers to the last bit") {
  SCOPED_TRACE(testing::Message() << "uniform " << uniform << ", width " << width);
  Words keys = awkward_keys();
  keys.resize(count, 7);
  const uint32_t size = format_of(type).bytes;
  Bytes expected(count * width * size);
  embedding::cpu_initialize(
      {keys, kTableSeed, {uniform != 0, 0.3F, -0.7F}, type, width, expected.data()},
      kCallingThread);
  Trial trial("initialize", setting);
  uint8_t* out = trial.output(random_bytes(expected.size(), 1), size);
  const PinionEmbeddingInitialize request{sizeof(request), type, uniform, width,
                                          kTableSeed,      0.3F, -0.7F,   trial.input(keys),
                                          count,           out};
  if (!trial.run(request, driver().embedding_extension().initialize)) {
    return false;
  }
  EXPECT_TRUE(same(trial.result(out), expected)) << trial.rule(rule);
  return true;
}

TEST(Embedding, InitializeRows) {
  bool handled = false;
  for (const PinionType type : kEmbeddingTypes) {
    for (const uint32_t uniform : {0, 1}) {
      handled |= check_initialize(Setting::kUnaligned, type, uniform, 16);
      for (const uint64_t width : {1, 27, 1030}) {
        handled |= check_initialize(Setting::kAligned, type, uniform, width);
      }
    }
  }
  skip_unless(handled, kNoInitialize);
}

TEST(Embedding, InitializeDeclinesAnUnknownType) {
  skip_unless(driver().embedding_extension().initialize != nullptr, kNoInitialize);
  Trial trial("initialize", Setting::kAligned);
  const PinionEmbeddingInitialize request{
      sizeof(request),       kNoSuchKind, 0, 1, 0, 1, 0, trial.input(Words{1}), 1,
      trial.output(Bytes(8))};
  EXPECT_FALSE(trial.run(request, driver().embedding_extension().initialize))
      << trial.rule("declines a type that it does not know");
}

TEST(Embedding, InitializeInStreamOrder) {
  skip_unless(check_initialize(Setting::kInStreamOrder, PINION_TYPE_FLOAT32, 0, 12), kNoInitialize);
}

TEST(Embedding, InitializeWithoutAStream) {
  skip_unless(check_initialize(Setting::kWithoutStream, PINION_TYPE_FLOAT32, 0, 12), kNoInitialize);
}

TEST(Large, InitializeAtFarOffsets) {
  skip_unless(check_initialize(Setting::kFarOffsets, PINION_TYPE_FLOAT32, 0, 12), kNoInitialize);
}

TEST(Large, InitializeManyRows) {
  skip_unless(check_initialize(Setting::kAligned, PINION_TYPE_FLOAT32, 1, 3, 70000,
                               "takes any number of rows"),
              kNoInitialize);
}

}  // namespace
}  // namespace pinion::conformance
