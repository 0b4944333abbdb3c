// The embedding extension's pool.
#include <algorithm>
#include <limits>
#include <numeric>

#include "tests/conformance/embedding_model.h"
#include "tests/conformance/trial.h"

namespace pinion::conformance {
namespace {

constexpr int64_t kTableRows = 40;
constexpr const char* kNoPool = "the driver does none of these calls of pool";

struct Pooling {
  PinionType type = PINION_TYPE_FLOAT32;
  uint64_t width = 12;
  uint64_t stride = 13;
  bool weighted = false;
  bool mean = false;
};

bool is_summed(int64_t row) {
  return row >= 0 && row < kTableRows;
}

// Some of those that are skipped would look valid in 32 bits.
std::vector<int64_t> pooled_rows(size_t count) {
  constexpr auto kFar = static_cast<int64_t>(k32Bits);
  const std::array<int64_t, 5> skipped{-1, kTableRows, kFar + 3, 3 - kFar, INT64_MIN};
  std::vector<int64_t> rows(count);
  for (size_t i = 0; i < count; ++i) {
    const auto row = static_cast<int64_t>(i * 7 % (kTableRows + skipped.size() + 2));
    rows[i] = row < kTableRows ? row : skipped[row % skipped.size()];
  }
  return rows;
}

PinionEmbeddingPool pool_of(Trial& trial, const Pooling& pooling, const Bytes& table,
                            const std::vector<int64_t>& rows, uint64_t bags) {
  const uint32_t size = format_of(pooling.type).bytes;
  PinionEmbeddingPool pool{};
  pool.struct_size = sizeof(pool);
  pool.type = pooling.type;
  pool.width = pooling.width;
  pool.table = trial.input(table, size);
  pool.row_count = kTableRows;
  pool.row_stride = pooling.stride;
  pool.rows = trial.input(rows);
  pool.count = rows.size();
  pool.out = trial.output(random_bytes(bags * pooling.width * size, 1), size);
  pool.bags = bags;
  return pool;
}

// Empty, short and long bags, and one of skipped rows only. Positions at both ends are in none.
std::vector<int64_t> bag_offsets() {
  std::vector<int64_t> offsets{2, 0, 4, 1, 255, 256, 0, 257, 3, 513, 600, 41};
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  return offsets;
}

// In the order that the extension lays down.
float sum_in_chunks(const std::vector<float>& terms) {
  float total = 0;
  for (size_t first = 0; first < terms.size(); first += PINION_POOL_CHUNK) {
    const size_t last = std::min<size_t>(first + PINION_POOL_CHUNK, terms.size());
    total += std::accumulate(terms.begin() + first, terms.begin() + last, 0.0F);
  }
  return total;
}

// Returns false if the driver declines.
bool check_sums(Setting setting, const Pooling& pooling) {
  SCOPED_TRACE(testing::Message() << "width " << pooling.width << ", stride " << pooling.stride);
  const Format& format = format_of(pooling.type);
  const std::vector<int64_t> offsets = bag_offsets();
  const std::vector<int64_t> rows = pooled_rows(offsets.back() + 5);
  const uint64_t bags = offsets.size() - 1;
  // Products of 8 and 16 digits are exact, whether or not a device fuses them with the additions.
  Reals table = random_reals(pooling.weighted ? format_of(PINION_TYPE_BFLOAT16) : format,
                             (kTableRows * pooling.stride) + pooling.width, 1);
  table = format.values(format.elements(table));
  std::vector<float> weights(rows.size(), 1);
  std::mt19937 random(2);
  for (size_t i = 0; pooling.weighted && i < weights.size(); ++i) {
    weights[i] = (static_cast<float>(random() % 65536) / 16384) - 1;
  }

  Trial trial("pool", setting);
  PinionEmbeddingPool pool = pool_of(trial, pooling, format.elements(table), rows, bags);
  pool.offsets = trial.input(offsets);
  pool.weights = pooling.weighted ? trial.input(weights) : nullptr;
  float* divisors_at = trial.output(std::vector<float>(pooling.mean ? bags : 0, -1));
  pool.divisors = divisors_at;
  pool.scratch =
      trial.output(std::vector(2 * ((rows.size() / PINION_POOL_CHUNK) + 1) * pooling.width,
                               std::numeric_limits<float>::quiet_NaN()));
  if (!trial.run(pool, driver().embedding_extension().pool)) {
    return false;
  }

  Reals sums;
  Reals slack;
  std::vector<float> divisors;
  for (uint64_t bag = 0; bag < bags; ++bag) {
    const auto summed = std::count_if(&rows[offsets[bag]], &rows[offsets[bag + 1]], is_summed);
    divisors.push_back(pooling.mean ? std::max(static_cast<float>(summed), 1.0F) : 1);
    for (uint64_t column = 0; column < pooling.width; ++column) {
      std::vector<float> terms;
      for (int64_t i = offsets[bag]; i < offsets[bag + 1]; ++i) {
        terms.push_back(is_summed(rows[i])
                            ? weights[i] *
                                  static_cast<float>(table[(rows[i] * pooling.stride) + column])
                            : 0);
      }
      sums.push_back(double{sum_in_chunks(terms)} / divisors.back());
      slack.push_back(1e-5 * static_cast<double>(summed) / divisors.back());
    }
  }
  const Bytes out = trial.result(static_cast<uint8_t*>(pool.out));
  EXPECT_TRUE(near(format, out, sums, slack))
      << trial.rule("sums the rows of each bag in float, and rounds once to nearest");
  if (pooling.mean) {
    EXPECT_EQ(trial.result(divisors_at), divisors)
        << trial.rule("counts the rows in each mean, or gives 1 for none");
  } else if (near(format, out, sums, slack)) {
    EXPECT_TRUE(near(format, out, sums, Reals(sums.size())))
        << trial.rule("adds in order, in chunks of PINION_POOL_CHUNK");
  }
  return true;
}

bool check_copies(Setting setting, const Pooling& pooling) {
  const Format& format = format_of(pooling.type);
  const std::vector<int64_t> rows = pooled_rows(50);
  Reals values = random_reals(format, (kTableRows * pooling.stride) + pooling.width, 1);
  values[0] = -0.0;
  values[7 * pooling.stride] = std::numeric_limits<double>::infinity();
  const Bytes table = format.elements(values);
  Trial trial("pool", setting);
  const PinionEmbeddingPool pool = pool_of(trial, pooling, table, rows, rows.size());
  if (!trial.run(pool, driver().embedding_extension().pool)) {
    return false;
  }
  const size_t row_bytes = pooling.width * format.bytes;
  Bytes expected(rows.size() * row_bytes);
  for (size_t i = 0; i < rows.size(); ++i) {
    if (is_summed(rows[i])) {
      std::copy_n(&table[rows[i] * pooling.stride * format.bytes], row_bytes,
                  &expected[i * row_bytes]);
    }
  }
  EXPECT_TRUE(same(trial.result(static_cast<uint8_t*>(pool.out)), expected))
      << trial.rule("without offsets copies each row, or gives zeros for one that is skipped");
  return true;
}

void check_each_layout(bool (*check)(Setting, const Pooling&), bool weighted, bool mean) {
  bool handled = false;
  for (const PinionType type : kEmbeddingTypes) {
    handled |= check(Setting::kUnaligned, {type, 8, 8, weighted, mean});
    for (const auto& [width, stride] : {std::pair(12, 13), {1, 1}, {4, 0}, {68, 72}}) {
      handled |= check(Setting::kAligned, {type, static_cast<uint64_t>(width),
                                           static_cast<uint64_t>(stride), weighted, mean});
    }
  }
  skip_unless(handled, kNoPool);
}

void check_pool_in(Setting setting) {
  skip_unless(check_sums(setting, {.weighted = true, .mean = true}), kNoPool);
}

TEST(Embedding, PoolCopiesRows) {
  check_each_layout(check_copies, false, false);
}

TEST(Embedding, PoolSumsBags) {
  check_each_layout(check_sums, false, false);
}

TEST(Embedding, PoolWeighsRows) {
  check_each_layout(check_sums, true, false);
}

TEST(Embedding, PoolTakesMeans) {
  check_each_layout(check_sums, false, true);
}

TEST(Embedding, PoolDeclinesAnUnknownType) {
  skip_unless(driver().embedding_extension().pool != nullptr, kNoPool);
  Trial trial("pool", Setting::kAligned);
  PinionEmbeddingPool pool = pool_of(trial, {}, Bytes(8192), {0}, 1);
  pool.type = kNoSuchKind;
  EXPECT_FALSE(trial.run(pool, driver().embedding_extension().pool))
      << trial.rule("declines a type that it does not know");
}

TEST(Embedding, PoolInStreamOrder) {
  check_pool_in(Setting::kInStreamOrder);
}

TEST(Embedding, PoolWithoutAStream) {
  check_pool_in(Setting::kWithoutStream);
}

TEST(Large, PoolAtFarOffsets) {
  check_pool_in(Setting::kFarOffsets);
}

}  // namespace
}  // namespace pinion::conformance
