// Every kernel of the driver, on Oclgrind's simulated device, which reports bad accesses, races and
// uninitialised values. Buffers have no spare bytes, and work spans several work-groups.
#include <cstring>
#include <numeric>

#include "backend/embedding/cpu_kernels.h"
#include "backend/embedding/cpu_quantized.h"
#include "backend/embedding/rules.h"
#include "tests/opencl/fixture.h"

namespace pinion::opencl_test {
namespace {

// The driver shares out work differently on the two. The GPU has only what OpenCL 1.2 promises.
constexpr Disguise kBareGpu{
    .type = CL_DEVICE_TYPE_GPU, .max_group_size = 24, .no_extensions = true};
constexpr Disguise kCpu{.type = CL_DEVICE_TYPE_CPU, .max_group_size = 4};

// NOLINTNEXTLINE(misc-multiple-inheritance): this is how a GoogleTest fixture gets a parameter.
class UnderOclgrind : public OpenCl, public testing::WithParamInterface<const Disguise*> {
 protected:
  void SetUp() override {
    testing::internal::CaptureStderr();
    OpenCl::SetUp();
    if (!IsSkipped()) {
      open_as(*GetParam());
      if (!device_name().starts_with("Oclgrind")) {
        GTEST_SKIP() << "run this under oclgrind";
      }
    }
  }

  void TearDown() override {
    OpenCl::TearDown();
    const std::string reports = testing::internal::GetCapturedStderr();
    EXPECT_TRUE(reports.empty()) << reports.substr(0, 3000);
  }

  Rows rows_in(const void* table, uint64_t capacity, const Words& queries) {
    const PinionHashLookup lookup = lookup_of(table, capacity, queries);
    ok(hashing().lookup(0, nullptr, &lookup));
    return download(lookup.rows, queries.size());
  }

  const char* audit(const uint8_t* table, uint64_t capacity) {
    const uint64_t buckets = hash::bucket_count_for(capacity);
    return hash::cpu_audit(download(table, (1 + buckets) * hash::kLineBytes).data(), buckets,
                           capacity);
  }
};

// Numbers between 0 and 1 of an embedding's type.
Bytes random_elements(PinionType type, size_t count, uint64_t seed) {
  Bytes bytes;
  embedding::with_element(type, [&]<class Element>(Element) {
    for (const uint16_t number : random_values<uint16_t>(count, seed)) {
      const auto element = embedding::narrow<Element>(static_cast<float>(number) / 65535);
      bytes.resize(bytes.size() + sizeof(element));
      std::memcpy(&bytes[bytes.size() - sizeof(element)], &element, sizeof(element));
    }
  });
  return bytes;
}

TEST_P(UnderOclgrind, AnIndexOutOfRangeIsReported) {
  const PinionRows rows{sizeof(rows),    upload(Bytes(8)), 1, 8, 8, upload(Rows{1}), 1,
                        upload(Bytes(8))};
  ok(api.gather_rows(0, nullptr, &rows));
  EXPECT_NE(testing::internal::GetCapturedStderr().find("Invalid read"), std::string::npos);
  testing::internal::CaptureStderr();
}

TEST_P(UnderOclgrind, Fills) {
  const Bytes pattern = random_values<uint8_t>(16, 1);
  for (const auto& [start, bytes] : {std::pair{0, 32}, {3, 2}, {5, 20}, {9, 17000}}) {
    Bytes expected(start + bytes);
    uint8_t* address = upload(expected);
    for (int i = 0; i < bytes; ++i) {
      expected[start + i] = pattern[i % 16];
    }
    ok(api.fill(0, nullptr, address + start, bytes, pattern.data()));
    EXPECT_EQ(download(address, expected.size()), expected);
  }
}

TEST_P(UnderOclgrind, GathersAndScattersWholeRows) {
  const Rows indices{4, -1, 0, 4, 2, 4, 0, 4, 4};
  for (const uint64_t width : {3, 6, 12, 24, 48, 1031}) {
    const Bytes packed = random_values<uint8_t>(indices.size() * width, 1);
    const auto row = [&](const Bytes& bytes, size_t i) {
      return Bytes(bytes.begin() + (i * width), bytes.begin() + ((i + 1) * width));
    };
    uint8_t* table = upload(Bytes(9 * width));
    PinionRows rows{sizeof(rows), table, 5, width, 2 * width, upload(indices), 9, upload(packed)};
    ok(api.scatter_rows(0, nullptr, &rows));
    const Bytes scattered = download(table, 9 * width);
    uint8_t* out = upload(Bytes(packed.size()));
    rows.packed = out;
    ok(api.gather_rows(0, nullptr, &rows));
    const Bytes gathered = download(out, packed.size());

    Rows winners;
    for (size_t i = 0; i < indices.size(); ++i) {
      const Bytes stored = indices[i] < 0 ? Bytes(width) : row(scattered, 2 * indices[i]);
      EXPECT_EQ(row(gathered, i), stored);
      if (stored == row(packed, i)) {
        winners.push_back(indices[i]);
      }
    }
    std::ranges::sort(winners);
    EXPECT_EQ(winners, Rows({0, 2, 4}));
  }
}

TEST_P(UnderOclgrind, PermutesElementsOfEverySize) {
  for (const uint32_t size : {1, 2, 4, 8, 16}) {
    const uint64_t n = size;
    const Bytes from = random_values<uint8_t>(105 * n, 1);
    Bytes expected(from.size());
    for (uint64_t i = 0; i < 105; ++i) {
      std::memcpy(&expected[i * n], &from[((i / 35) + (i / 7 % 5 * 3) + (i % 7 * 15)) * n], n);
    }
    auto* to = allocate<uint8_t>(from.size());
    const PinionStridedCopy copy{sizeof(copy),
                                 3,
                                 {3, 5, 7},
                                 {to, PINION_TYPE_BYTES, size, {35 * n, 7 * n, n}},
                                 {upload(from), PINION_TYPE_BYTES, size, {n, 3 * n, 15 * n}}};
    ok(api.copy_strided(0, nullptr, &copy));
    EXPECT_EQ(download(to, from.size()), expected);
  }
}

TEST_P(UnderOclgrind, ConvertsThroughEveryPairOfTypes) {
  constexpr uint32_t kSizes[] = {0, 1, 1, 1, 2, 4, 8, 2, 2, 4, 8};
  const PinionType last = disguise.no_extensions ? PINION_TYPE_FLOAT32 : PINION_TYPE_FLOAT64;
  const auto converted = [&](const PinionView& from, PinionType type) {
    const uint32_t size = kSizes[type];
    const PinionView to{allocate<uint8_t>(size_t{3} * size), type, size, {size}};
    const PinionStridedCopy copy{sizeof(copy), 1, {3}, to, from};
    ok(api.copy_strided(0, nullptr, &copy));
    return to;
  };
  const PinionView start{upload(Rows{0, 1, 100}), PINION_TYPE_INT64, 8, {8}};
  for (PinionType from = PINION_TYPE_BOOL; from <= last; ++from) {
    const PinionView source = converted(start, from);
    for (PinionType to = PINION_TYPE_BOOL; to <= last; ++to) {
      const PinionView end = converted(converted(source, to), PINION_TYPE_INT64);
      const bool via_bool = from == PINION_TYPE_BOOL || to == PINION_TYPE_BOOL;
      EXPECT_EQ(download(static_cast<int64_t*>(end.address), 3), Rows({0, 1, via_bool ? 1 : 100}))
          << from << " to " << to;
    }
  }
}

TEST_P(UnderOclgrind, BuildsChangesAndRehashesATable) {
  constexpr uint64_t kCapacity = 260;
  const uint64_t buckets = hash::bucket_count_for(kCapacity);
  Words keys = random_values<uint64_t>(250, 1);
  Rows expected(keys.size());
  std::iota(expected.begin(), expected.end(), 0);
  auto* table = allocate<uint8_t>((1 + buckets) * hash::kLineBytes);
  const auto build = [&](const Words& words) {
    const PinionHashBuild request{sizeof(request), table, buckets, 5, upload(words), words.size()};
    int64_t duplicate = 0;
    ok(hashing().build(0, nullptr, &request, &duplicate));
    return duplicate;
  };
  Words first(keys.begin(), keys.begin() + 100);
  Words repeating = first;
  repeating[90] = repeating[40] = repeating[3];
  EXPECT_EQ(build(repeating), 40);
  EXPECT_EQ(build(first), -1);

  const PinionHashUpdate erase =
      update_of(table, kCapacity, {keys[1], keys[2], keys[3], keys[4], keys[1]}, {1, 2, -1, 5, 1});
  ok(hashing().erase(0, nullptr, &erase));
  expected[1] = expected[2] = -1;
  const PinionHashUpdate append =
      update_of(table, kCapacity, Words(keys.begin() + 100, keys.end()), {}, 250);
  ok(hashing().append(0, nullptr, &append));
  const PinionHashUpdate revive = update_of(table, kCapacity, {keys[2]}, {expected[2] = 255}, 256);
  ok(hashing().append(0, nullptr, &revive));
  EXPECT_EQ(rows_in(table, kCapacity, keys), expected);
  EXPECT_STREQ(audit(table, kCapacity), nullptr);

  auto* larger = allocate<uint8_t>((1 + hash::bucket_count_for(300)) * hash::kLineBytes);
  const PinionHashRehash rehash{sizeof(rehash), larger, hash::bucket_count_for(300), table,
                                buckets};
  ok(hashing().rehash(0, nullptr, &rehash));
  EXPECT_EQ(rows_in(larger, 300, keys), expected);
  EXPECT_STREQ(audit(larger, 300), nullptr);
}

TEST_P(UnderOclgrind, LooksUpStringsWithinTheirBoundsAndGathers) {
  uint8_t* table = upload(cpu_table({}, 7));
  const PinionHashUpdate append = update_of(table, 7, Words(7, 77), {}, 7);
  ok(hashing().append(0, nullptr, &append));
  const Bytes values = random_values<uint8_t>(size_t{7} * 12, 1);
  // The keys are a to f and a damaged one. The queries are f, z, b, and a that is not valid.
  PinionHashLookup lookup = lookup_of(table, 7, Words(4, 77));
  lookup.key_text = {upload(Rows{1, 2, 3, 4, 5, 6, 900}), upload(Bytes{1, 2, 3, 4, 5, 6}), 6};
  lookup.query_text = {upload(Rows{1, 2, 3, 4}), upload(Bytes{6, 26, 2, 1}), 4};
  lookup.valid = upload(Bytes{1, 1, 1, 0});
  auto* out = allocate<uint8_t>(48);
  lookup.out = out;
  lookup.values = upload(values);
  lookup.row_bytes = lookup.row_stride = 12;
  std::ranges::fill(lookup.fill, 9);
  ok(hashing().lookup(0, nullptr, &lookup));
  EXPECT_EQ(download(lookup.rows, 4), Rows({5, -1, 1, -1}));
  Bytes expected(48, 9);
  std::copy_n(&values[60], 12, expected.data());
  std::copy_n(&values[12], 12, &expected[24]);
  EXPECT_EQ(download(out, 48), expected);
}

TEST_P(UnderOclgrind, StaysInsideADamagedTable) {
  const Bytes damaged(cpu_table({}, 20).size(), 0xFF);
  EXPECT_EQ(rows_in(upload(damaged), 20, {0, UINT64_MAX}), Rows({-1, -1}));
}

TEST_P(UnderOclgrind, PoolsToTheCpusBits) {
  constexpr uint64_t kWidth = 3;
  const Rows offsets{2, 5, 5, 300, 600};
  Rows rows(600);
  std::ranges::generate(rows, [n = 0]() mutable { return (++n * 5 % 12) - 1; });
  const Bytes weights = random_elements(PINION_TYPE_FLOAT32, rows.size(), 2);
  for (const PinionType type : {PINION_TYPE_FLOAT32, PINION_TYPE_FLOAT16, PINION_TYPE_BFLOAT16}) {
    for (const bool has_bags : {true, false}) {
      const Bytes table = random_elements(type, 10 * kWidth, 1);
      const uint64_t bags = has_bags ? offsets.size() - 1 : 20;
      std::vector<float> scratch(embedding::scratch_rows(rows.size()) * kWidth);
      std::vector<float> divisors(bags);
      Bytes out(bags * table.size() / 10);
      PinionEmbeddingPool pool{.struct_size = sizeof(pool),
                               .type = type,
                               .width = kWidth,
                               .table = table.data(),
                               .row_count = 10,
                               .row_stride = kWidth,
                               .rows = rows.data(),
                               .count = has_bags ? rows.size() : bags,
                               .offsets = has_bags ? offsets.data() : nullptr,
                               .weights = has_bags ? weights.data() : nullptr,
                               .divisors = has_bags ? divisors.data() : nullptr,
                               .scratch = scratch.data(),
                               .out = out.data(),
                               .bags = bags};
      embedding::cpu_pool({&pool, 1}, 0, kCallingThread);
      pool.table = upload(table);
      pool.rows = upload(rows);
      pool.offsets = has_bags ? upload(offsets) : nullptr;
      pool.weights = has_bags ? upload(weights) : nullptr;
      pool.divisors = has_bags ? allocate<float>(bags) : nullptr;
      pool.scratch = allocate<float>(scratch.size());
      pool.out = allocate<uint8_t>(out.size());
      ok(embeddings().pool(0, nullptr, &pool));
      EXPECT_EQ(download(static_cast<uint8_t*>(pool.out), out.size()), out);
    }
  }
}

TEST_P(UnderOclgrind, InitializesToTheCpusBitsOrDeclines) {
  constexpr uint64_t kWidth = 21;
  const Words keys{0, 7, UINT64_MAX};
  for (const uint32_t uniform : {0, 1}) {
    std::vector<float> rows(keys.size() * kWidth);
    embedding::cpu_initialize(
        {keys, 5, {uniform != 0, 0.5, 2}, PINION_TYPE_FLOAT32, kWidth, rows.data()},
        kCallingThread);
    auto* out = allocate<float>(rows.size());
    const PinionEmbeddingInitialize request{
        sizeof(request), PINION_TYPE_FLOAT32, uniform, kWidth, 5, 0.5, 2,
        upload(keys),    keys.size(),         out};
    const PinionStatus status = embeddings().initialize(0, nullptr, &request);
    EXPECT_TRUE(status == PINION_UNSUPPORTED || download(out, rows.size()) == rows);
  }
}

TEST_P(UnderOclgrind, FindsInTwoTablesAtOnce) {
  const std::array<Words, 2> keys{Words{5, 0, 9}, Words{9, 4}};
  std::array<PinionHashLookup, 2> lookups{};
  for (size_t i = 0; i < keys.size(); ++i) {
    const uint64_t buckets = hash::bucket_count_for(keys.at(i).size());
    std::vector<hash::Bucket> lines(1 + buckets);
    hash::cpu_build(
        {sizeof(PinionHashBuild), lines.data(), buckets, 1, keys.at(i).data(), keys.at(i).size()},
        kCallingThread);
    lookups.at(i) = lookup_of(upload(lines), keys.at(i).size(), {9, 0, 3});
  }
  const std::array<const PinionHashLookup*, 2> requests{lookups.data(), &lookups[1]};
  const PinionEmbeddingFinds finds{sizeof(finds), requests.data(), requests.size()};
  ok(embeddings().find_many(0, nullptr, &finds));
  EXPECT_EQ(download(lookups[0].rows, 3), Rows({2, 1, -1}));
  EXPECT_EQ(download(lookups[1].rows, 3), Rows({0, -1, -1}));
}

TEST_P(UnderOclgrind, StepsToTheCpusBits) {
  constexpr uint64_t kWidth = 19;
  const Rows rows{5, 0, 3, 1, 4};
  for (const PinionType type : {PINION_TYPE_FLOAT32, PINION_TYPE_FLOAT16, PINION_TYPE_BFLOAT16}) {
    for (PinionStepRule rule = PINION_STEP_SGD; rule <= PINION_STEP_ADAM; ++rule) {
      const bool row_wise = rule == PINION_STEP_ROW_WISE_ADAGRAD;
      const Bytes gradient = random_elements(type, rows.size() * kWidth, 1);
      Bytes weight = random_elements(type, 6 * kWidth, 2);
      Bytes squares = random_elements(PINION_TYPE_FLOAT32, row_wise ? 6 : 6 * kWidth, 3);
      Bytes averages = random_elements(PINION_TYPE_FLOAT32, 6 * kWidth, 4);
      PinionEmbeddingStep step{.struct_size = sizeof(step),
                               .type = type,
                               .rule = rule,
                               .width = kWidth,
                               .weight = upload(weight),
                               .row_count = 6,
                               .squares = upload(squares),
                               .averages = upload(averages),
                               .rows = upload(rows),
                               .gradient = upload(gradient),
                               .count = rows.size(),
                               .learning_rate = 0.1,
                               .decay = 0.99,
                               .eps = 1e-6,
                               .beta1 = 0.9,
                               .beta2 = 0.999,
                               .rounding_seed = static_cast<uint32_t>(rule % 2 * 77)};
      ok(embeddings().step(0, nullptr, &step));
      const Bytes new_weight = download(static_cast<uint8_t*>(step.weight), weight.size());
      const Bytes new_squares = download(static_cast<uint8_t*>(step.squares), squares.size());
      step.weight = weight.data();
      step.squares = squares.data();
      step.averages = averages.data();
      step.rows = rows.data();
      step.gradient = gradient.data();
      embedding::cpu_step(std::array{embedding::CpuStep{step}}, kCallingThread);
      EXPECT_EQ(new_weight, weight) << "rule " << rule;
      EXPECT_EQ(new_squares, squares) << "rule " << rule;
    }
  }
}

TEST_P(UnderOclgrind, ExpandsToTheCpusBits) {
  constexpr uint64_t kWidth = 19;
  constexpr uint64_t kStored = 5;
  const Rows rows{4, -1, 0, kStored, 4, 2};
  std::vector<float> numbers(kStored * kWidth);
  std::ranges::copy(random_values<uint16_t>(numbers.size(), 1), numbers.begin());
  for (const uint32_t bits : {8, 4}) {
    Bytes table(kStored * PINION_QUANTIZED_ROW_BYTES(kWidth, bits));
    ASSERT_EQ(embedding::cpu_quantize({numbers.data(), kStored, kWidth, bits, table.data()},
                                      kCallingThread),
              -1);
    for (const PinionType type : {PINION_TYPE_FLOAT32, PINION_TYPE_FLOAT16, PINION_TYPE_BFLOAT16}) {
      for (const bool has_rows : {true, false}) {
        const uint64_t count = has_rows ? rows.size() : kStored;
        Bytes out = random_elements(type, count * kWidth, 2);
        PinionEmbeddingExpand expand{.struct_size = sizeof(expand),
                                     .type = type,
                                     .bits = bits,
                                     .width = kWidth,
                                     .table = table.data(),
                                     .row_count = kStored,
                                     .rows = has_rows ? rows.data() : nullptr,
                                     .count = count,
                                     .fill = -2.7F,
                                     .out = out.data()};
        embedding::cpu_expand(expand, kCallingThread);
        expand.table = upload(table);
        expand.rows = has_rows ? upload(rows) : nullptr;
        expand.out = allocate<uint8_t>(out.size());
        ok(embeddings().expand(0, nullptr, &expand));
        EXPECT_EQ(download(static_cast<uint8_t*>(expand.out), out.size()), out) << bits << " bits";
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Devices, UnderOclgrind, testing::Values(&kBareGpu, &kCpu),
                         [](const auto& info) { return info.index == 0 ? "BareGpu" : "Cpu"; });

}  // namespace
}  // namespace pinion::opencl_test
