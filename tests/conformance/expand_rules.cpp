// The embedding extension's expand.
#include <bit>

#include "tests/conformance/embedding_model.h"
#include "tests/conformance/sparse.h"
#include "tests/conformance/trial.h"

namespace pinion::conformance {
namespace {

constexpr uint64_t kStoredRows = 7;
constexpr float kExpandFill = -2.7F;
constexpr const char* kNoExpand = "the driver does none of these calls of expand";

PinionEmbeddingExpand expand_of(PinionType type, uint32_t bits, uint64_t width, uint64_t row_count,
                                uint64_t count) {
  return {.struct_size = sizeof(PinionEmbeddingExpand),
          .type = type,
          .bits = bits,
          .width = width,
          .table = nullptr,
          .row_count = row_count,
          .rows = nullptr,
          .count = count,
          .fill = kExpandFill,
          .out = nullptr};
}

// No `rows` means all of them. Returns false if the driver declines.
bool check_expand(Setting setting, PinionType type, uint32_t bits, uint64_t width,
                  const std::vector<int64_t>& rows) {
  SCOPED_TRACE(testing::Message() << bits << " bits, width " << width);
  const Format& format = format_of(type);
  PinionEmbeddingExpand expand =
      expand_of(type, bits, width, kStoredRows, rows.empty() ? kStoredRows : rows.size());
  const uint64_t words = PINION_QUANTIZED_ROW_BYTES(width, bits) / 4;
  std::vector<uint32_t> table(kStoredRows * words);
  std::ranges::generate(table, std::mt19937(width));
  const Reals numbers = random_reals(kFloat, 2 * kStoredRows, 1);
  for (uint64_t row = 0; row < kStoredRows; ++row) {
    const auto scale = static_cast<float>(std::abs(numbers[2 * row]) + 0.01);
    table[((row + 1) * words) - 2] = std::bit_cast<uint32_t>(scale) & ~0xFFU;
    table[((row + 1) * words) - 1] =
        std::bit_cast<uint32_t>(static_cast<float>(numbers[(2 * row) + 1]));
  }

  Trial trial("expand", setting);
  uint8_t* out = trial.output(Bytes(expand.count * width * format.bytes, 0x55), format.bytes);
  expand.table = trial.input(table);
  expand.rows = trial.input(rows);
  expand.out = out;
  if (!trial.run(expand, driver().embedding_extension().expand)) {
    return false;
  }
  Reals expected(expand.count * width, kExpandFill);
  for (uint64_t i = 0; i < expand.count; ++i) {
    const uint64_t row = rows.empty() ? i : rows[i];
    for (uint64_t column = 0; row < kStoredRows && column < width; ++column) {
      const uint32_t* own = &table[row * words];
      const uint32_t code = (own[column * bits / 32] >> (column * bits % 32)) & ((1U << bits) - 1);
      expected[(i * width) + column] =
          (static_cast<float>(code) * std::bit_cast<float>(own[words - 2])) +
          std::bit_cast<float>(own[words - 1]);
    }
  }
  EXPECT_TRUE(near(format, trial.result(out), expected, Reals(expected.size())))
      << trial.rule("gives exactly code * scale + offset, or the fill");
  return true;
}

void check_expand_in(Setting setting) {
  skip_unless(check_expand(setting, PINION_TYPE_FLOAT32, 8, 12, {6, 1, 2}), kNoExpand);
}

TEST(Embedding, ExpandRows) {
  const std::vector<int64_t> rows{6, -1, 0, kStoredRows, 6, INT64_MIN, 0x1'0000'0001, 3};
  bool handled = false;
  for (const PinionType type : kEmbeddingTypes) {
    for (const uint32_t bits : {8, 4}) {
      handled |= check_expand(Setting::kUnaligned, type, bits, 8, rows);
      for (const uint64_t width : {1, 35, 64, 1030}) {
        handled |= check_expand(Setting::kAligned, type, bits, width,
                                width == 35 ? std::vector<int64_t>() : rows);
      }
    }
  }
  skip_unless(handled, kNoExpand);
}

TEST(Embedding, ExpandDeclinesAnUnknownTypeOrSize) {
  skip_unless(driver().embedding_extension().expand != nullptr, kNoExpand);
  for (PinionEmbeddingExpand expand :
       {expand_of(kNoSuchKind, 8, 1, 1, 1), expand_of(PINION_TYPE_FLOAT32, 2, 1, 1, 1)}) {
    Trial trial("expand", Setting::kAligned);
    expand.table = trial.input(std::vector<float>(3, 1));
    expand.out = trial.output(std::vector<float>(2, 1));
    EXPECT_FALSE(trial.run(expand, driver().embedding_extension().expand))
        << trial.rule("declines a type or a number of bits that it does not know");
  }
}

TEST(Embedding, ExpandInStreamOrder) {
  check_expand_in(Setting::kInStreamOrder);
}

TEST(Embedding, ExpandWithoutAStream) {
  check_expand_in(Setting::kWithoutStream);
}

TEST(Large, ExpandAtFarOffsets) {
  check_expand_in(Setting::kFarOffsets);
}

// In these two every scale is 0, so a row is its offset.
TEST(Large, ExpandOfFarRows) {
  constexpr uint64_t kFloats = 3;  // in a row of one element
  const uint64_t far = (k32Bits / 4 / kFloats) + 5;
  Sparse<float> table((far + 1) * kFloats);
  table.set_all(far * kFloats, (far + 1) * kFloats, 0);
  table.set((far * kFloats) + 2, 7);
  const Sparse<int64_t> rows(1, static_cast<int64_t>(far));
  Sparse<float> out(1);
  out.await(0, 7);
  PinionEmbeddingExpand expand = expand_of(PINION_TYPE_FLOAT32, 8, 1, far + 1, 1);
  expand.table = table.at(), expand.rows = rows.at(), expand.out = out.at();
  run_or_skip("expand", driver().embedding_extension().expand, expand);
  EXPECT_TRUE(out.as_awaited()) << rule("expand takes offsets past 32 bits");
}

TEST(Large, ExpandOfManyAndWideRows) {
  const uint64_t many = scaled(kPastSmallBlocks, kPastThreads);
  for (const auto& [count, width] : {std::pair<uint64_t, uint64_t>(many, 1), {1, many}}) {
    const uint64_t floats = PINION_QUANTIZED_ROW_BYTES(width, 8) / 4;
    Sparse<float> table(floats, 0);
    table.set(floats - 1, 7);
    const Sparse<int64_t> rows(count, 0);
    Sparse<float> out(many);
    for (const uint64_t index : landmarks(many)) {
      out.await(index, 7);
    }
    PinionEmbeddingExpand expand = expand_of(PINION_TYPE_FLOAT32, 8, width, 1, count);
    expand.table = table.at(), expand.rows = rows.at(), expand.out = out.at();
    run_or_skip("expand", driver().embedding_extension().expand, expand);
    EXPECT_TRUE(out.as_awaited()) << rule("expand takes any number of rows and columns");
  }
}

}  // namespace
}  // namespace pinion::conformance
