// The embedding extension's batches. Each request must do what the CPU's kernel does with it alone.
#include <list>
#include <numeric>

#include "backend/embedding/cpu_kernels.h"
#include "backend/embedding/rules.h"
#include "tests/conformance/embedding_model.h"
#include "tests/conformance/tables.h"
#include "tests/conformance/trial.h"

namespace pinion::conformance {
namespace {

constexpr const char* kNoBatch = "the driver does none of these batches";
constexpr const char* kEachRequest = "does each request as it would be done alone";
// More than one launch of either of the built-in GPU drivers takes.
constexpr size_t kManyRequests = 140;

// Makes a batch of requests, whose operands are on the device and on the host too.
template <class Request>
class BatchTrial {
 public:
  BatchTrial(const char* function, Setting setting) : trial(function, setting) {}

  void add() {
    on_device_.emplace_back().struct_size = on_host.emplace_back().struct_size = sizeof(Request);
  }

  // These three change the latest request.
  template <class Field, class Value>
  void set(Field Request::* field, Value value) {
    on_device_.back().*field = on_host.back().*field = static_cast<Field>(value);
  }

  template <class Field>
  void input(Field* Request::* field, const Bytes& contents, size_t alignment) {
    on_device_.back().*field = reinterpret_cast<Field*>(trial.input(contents, alignment));
    on_host.back().*field = reinterpret_cast<Field*>(copies_.emplace_back(contents).data());
  }

  // Without a format, it is scratch.
  void output(void* Request::* field, const Bytes& contents, const Format* format) {
    uint8_t* address = trial.output(contents, format != nullptr ? format->bytes : sizeof(float));
    on_device_.back().*field = address;
    on_host.back().*field = copies_.emplace_back(contents).data();
    if (format != nullptr) {
      outputs_.push_back({address, &copies_.back(), format});
    }
  }

  // Points the latest request into the first one's output.
  void output_beside_first(void* Request::* field, size_t bytes) {
    for (std::vector<Request>* requests : {&on_device_, &on_host}) {
      requests->back().*field = static_cast<uint8_t*>(requests->front().*field) + bytes;
    }
  }

  Request& on_device() { return on_device_.back(); }

  template <class Batch>
  bool run(Batch batch, PinionStatus (*function)(int32_t, PinionStream*, const Batch*)) {
    std::vector<const Request*> addresses;
    addresses.reserve(on_device_.size());
    for (const Request& request : on_device_) {
      addresses.push_back(&request);
    }
    batch.struct_size = sizeof(batch);
    batch.requests = addresses.data();
    batch.count = addresses.size();
    return function != nullptr && trial.run(batch, [&](const Stream& stream, const Batch& kept) {
      const bool handled = takes(function(device(), stream.handle(), &kept), name());
      std::ranges::fill(on_device_, Request());  // they are valid during the call only
      return handled;
    });
  }

  // A device may fuse operations and divide less exactly, and so round a 16-bit float the other
  // way.
  void expect_the_hosts_outputs() const {
    for (const auto& [address, expected, format] : outputs_) {
      const Reals values = format->values(*expected);
      const double slack = format->bytes == sizeof(float) ? 1e-5 : 0x1p-6;
      ASSERT_TRUE(near(*format, trial.result(address), values, Reals(values.size(), slack)))
          << trial.rule(kEachRequest);
    }
  }

  Trial trial;
  std::vector<Request> on_host;

 private:
  struct Output {
    uint8_t* address;
    const Bytes* expected;
    const Format* format;
  };

  static const char* name() {
    return std::is_same_v<Request, PinionHashLookup>      ? "find_many"
           : std::is_same_v<Request, PinionEmbeddingPool> ? "pool_many"
                                                          : "step_many";
  }

  std::vector<Request> on_device_;
  std::list<Bytes> copies_;
  std::vector<Output> outputs_;
};

bool check_finds(Setting setting, size_t count) {
  using Lookup = PinionHashLookup;
  const Words all_keys = awkward_keys();
  BatchTrial<Lookup> batch("find_many", setting);
  std::vector<std::pair<const int64_t*, Rows>> expected;
  for (size_t i = 0; i < count; ++i) {
    const Words keys(all_keys.begin() + (i % 7), all_keys.begin() + 9 + (i * 37 % 90));
    const Table table(keys.size(), keys);
    const Words queries(all_keys.rend() - 1 - (i == 1 ? 700 : (i + 4) * 11 % 50), all_keys.rend());
    Rows rows = table.find(queries);
    Bytes valid(i % 2 == 0 ? 0 : queries.size());
    for (size_t k = 0; k < valid.size(); ++k) {
      rows[k] = (valid[k] = k % 3) != 0 ? rows[k] : -1;
    }
    batch.add();
    batch.input(&Lookup::table, table.lines, hash::kLineBytes);
    batch.set(&Lookup::bucket_count, table.bucket_count());
    batch.set(&Lookup::row_count, keys.size());
    batch.input(&Lookup::queries, as_bytes(queries), sizeof(uint64_t));
    batch.input(&Lookup::valid, valid, 1);
    batch.set(&Lookup::count, queries.size());
    expected.emplace_back(batch.on_device().rows = batch.trial.output(Rows(rows.size(), -7)), rows);
  }
  if (!batch.run(PinionEmbeddingFinds(), driver().embedding_extension().find_many)) {
    return false;
  }
  EXPECT_TRUE(std::ranges::all_of(expected, [&](const auto& each) {
    return batch.trial.result(each.first) == each.second;
  })) << batch.trial.rule(kEachRequest);
  return true;
}

uint64_t width_of(size_t request) {
  return std::array{8, 3, 68, 1, 4}.at(request % 5);
}

// The requests take turns to copy, sum, weigh and take means. Some have long bags.
bool check_pools(Setting setting, size_t count, PinionType type, bool side_by_side) {
  using Pool = PinionEmbeddingPool;
  constexpr uint64_t kTableRows = 11;
  const Format& format = format_of(type);
  uint64_t out_stride = side_by_side ? 4 : 0;
  for (size_t i = 0; side_by_side && i < count; ++i) {
    out_stride += width_of(i);
  }
  BatchTrial<Pool> batch("pool_many", setting);
  for (size_t i = 0, column = 0; i < count; column += width_of(i++)) {
    const uint64_t width = width_of(i);
    const uint64_t bags = side_by_side ? 6 : 1 + ((i + 4) % 6);
    std::vector<int64_t> offsets{0, 3, i % 3 == 1 ? 300 : 2, 0, i % 3 == 1 ? 270 : 1, 5, 2};
    offsets.resize(i % 4 == 0 ? 0 : bags + 1);
    std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
    Rows rows(offsets.empty() ? bags : offsets.back());
    std::ranges::generate(rows,
                          [k = static_cast<int64_t>(i)]() mutable { return (k += 5) % 13 - 1; });
    // Small integers, whose sums are exact.
    Reals table = random_reals(format, kTableRows * (width + (i % 2)), i);
    std::ranges::for_each(table, [](double& value) { value = std::round(4 * value); });
    batch.add();
    batch.set(&Pool::type, type);
    batch.set(&Pool::width, width);
    batch.input(&Pool::table, format.elements(table), format.bytes);
    batch.set(&Pool::row_count, kTableRows);
    batch.set(&Pool::row_stride, width + (i % 2));
    batch.input(&Pool::rows, as_bytes(rows), sizeof(int64_t));
    batch.set(&Pool::count, rows.size());
    batch.set(&Pool::bags, bags);
    if (!offsets.empty()) {
      batch.input(&Pool::offsets, as_bytes(offsets), sizeof(int64_t));
      batch.output(&Pool::scratch,
                   Bytes(embedding::scratch_rows(rows.size()) * width * sizeof(float), 0xFF),
                   nullptr);
    }
    if (i % 4 == 2) {
      batch.input(&Pool::weights, kFloat.elements(Reals(rows.size(), -0.5)), sizeof(float));
    } else if (i % 4 == 3) {
      batch.output(&Pool::divisors, kFloat.elements(Reals(bags, -1)), &kFloat);
    }
    if (side_by_side && i > 0) {
      batch.output_beside_first(&Pool::out, column * format.bytes);
    } else {
      batch.output(&Pool::out, format.elements(Reals(bags * std::max(out_stride, width), 99)),
                   &format);
    }
  }
  if (!batch.run(PinionEmbeddingPools{0, nullptr, 0, out_stride},
                 driver().embedding_extension().pool_many)) {
    return false;
  }
  embedding::cpu_pool(batch.on_host, out_stride, kCallingThread);
  batch.expect_the_hosts_outputs();
  return true;
}

// Each request has settings of its own.
bool check_steps(Setting setting, size_t count, PinionType type, PinionStepRule step_rule) {
  using Step = PinionEmbeddingStep;
  const Format& format = format_of(type);
  BatchTrial<Step> batch("step_many", setting);
  for (size_t i = 0; i < count; ++i) {
    const uint64_t width = width_of(i);
    const uint64_t row_count = 5 + (i % 3);
    Rows rows{4, 0, 2};
    rows.resize((i + 3) % 4);
    const uint64_t stepped = rows.empty() ? row_count : rows.size();
    batch.add();
    batch.on_device() = batch.on_host.back() = step_of(type, step_rule, row_count, width, stepped);
    batch.set(&Step::learning_rate, 0.2 * static_cast<double>(1 + (i % 3)));
    batch.set(&Step::decay, 1 - (0.1 * static_cast<double>(i % 4)));
    batch.output(&Step::weight, format.elements(random_reals(format, row_count * width, i)),
                 &format);
    const uint64_t squares = row_count * (step_rule == PINION_STEP_ROW_WISE_ADAGRAD ? 1 : width);
    if (step_rule != PINION_STEP_SGD) {
      batch.output(&Step::squares, kFloat.elements(random_reals(kFloat, squares, i + 1, 0)),
                   &kFloat);
    }
    if (step_rule == PINION_STEP_ADAM) {
      batch.output(&Step::averages, kFloat.elements(random_reals(kFloat, squares, i + 2)), &kFloat);
    }
    if (!rows.empty()) {
      batch.input(&Step::rows, as_bytes(rows), sizeof(int64_t));
    }
    batch.input(&Step::gradient, format.elements(random_reals(format, stepped * width, i + 3)),
                format.bytes);
  }
  if (!batch.run(PinionEmbeddingSteps(), driver().embedding_extension().step_many)) {
    return false;
  }
  for (const Step& step : batch.on_host) {
    embedding::cpu_step(std::array{embedding::CpuStep{step}}, kCallingThread);
  }
  batch.expect_the_hosts_outputs();
  return true;
}

TEST(Embedding, FindManyTables) {
  bool handled = check_finds(Setting::kUnaligned, 1);
  handled |= check_finds(Setting::kAligned, 4);
  skip_unless(handled, kNoBatch);
}

TEST(Embedding, PoolManyTables) {
  bool handled = false;
  for (const PinionType type : kEmbeddingTypes) {
    for (const bool side_by_side : {false, true}) {
      handled |= check_pools(Setting::kAligned, 1, type, side_by_side);
      handled |= check_pools(Setting::kAligned, 20, type, side_by_side);
      handled |= check_pools(Setting::kUnaligned, 5, type, side_by_side);
    }
  }
  skip_unless(handled, kNoBatch);
}

TEST(Embedding, StepManyTables) {
  bool handled = false;
  for (const PinionType type : kEmbeddingTypes) {
    for (PinionStepRule step_rule = PINION_STEP_SGD; step_rule <= PINION_STEP_ADAM; ++step_rule) {
      handled |= check_steps(Setting::kAligned, 1, type, step_rule);
      handled |= check_steps(Setting::kUnaligned, 6, type, step_rule);
    }
  }
  skip_unless(handled, kNoBatch);
}

bool check_weighed_pools(Setting setting, size_t count) {
  return check_pools(setting, count, PINION_TYPE_FLOAT32, true);
}

bool check_adam_steps(Setting setting, size_t count) {
  return check_steps(setting, count, PINION_TYPE_FLOAT32, PINION_STEP_ADAM);
}

#define RULES_OF_EVERY_BATCH(Name, check)                           \
  TEST(Embedding, Name##InALongBatch) {                             \
    skip_unless(check(Setting::kAligned, kManyRequests), kNoBatch); \
  }                                                                 \
  TEST(Embedding, Name##InStreamOrder) {                            \
    skip_unless(check(Setting::kInStreamOrder, 4), kNoBatch);       \
  }                                                                 \
  TEST(Embedding, Name##WithoutAStream) {                           \
    skip_unless(check(Setting::kWithoutStream, 4), kNoBatch);       \
  }                                                                 \
  TEST(Large, Name##AtFarOffsets) {                                 \
    skip_unless(check(Setting::kFarOffsets, 4), kNoBatch);          \
  }

RULES_OF_EVERY_BATCH(FindMany, check_finds)
RULES_OF_EVERY_BATCH(PoolMany, check_weighed_pools)
RULES_OF_EVERY_BATCH(StepMany, check_adam_steps)

TEST(Embedding, PoolManyDeclinesAnUnknownType) {
  skip_unless(driver().embedding_extension().pool_many != nullptr, kNoBatch);
  BatchTrial<PinionEmbeddingPool> batch("pool_many", Setting::kAligned);
  batch.add();
  batch.on_device() = {sizeof(PinionEmbeddingPool),
                       kNoSuchKind,
                       1,
                       batch.trial.input(Reals{1}),
                       1,
                       1,
                       batch.trial.input(Rows{0}),
                       1,
                       nullptr,
                       nullptr,
                       nullptr,
                       nullptr,
                       batch.trial.output(Reals{0}),
                       1};
  EXPECT_FALSE(batch.run(PinionEmbeddingPools(), driver().embedding_extension().pool_many))
      << batch.trial.rule("declines a type that it does not know");
}

TEST(Embedding, StepManyDeclinesAnUnknownTypeOrRule) {
  skip_unless(driver().embedding_extension().step_many != nullptr, kNoBatch);
  for (PinionEmbeddingStep step : {step_of(kNoSuchKind, PINION_STEP_SGD, 1, 1, 1),
                                   step_of(PINION_TYPE_FLOAT32, kNoSuchKind, 1, 1, 1)}) {
    BatchTrial<PinionEmbeddingStep> batch("step_many", Setting::kAligned);
    const std::vector<float> ones(2, 1);
    step.weight = batch.trial.output(ones);
    step.squares = batch.trial.output(ones);
    step.averages = batch.trial.output(ones);
    step.gradient = batch.trial.input(ones);
    batch.add();
    batch.on_device() = step;
    EXPECT_FALSE(batch.run(PinionEmbeddingSteps(), driver().embedding_extension().step_many))
        << batch.trial.rule("declines a type or a rule that it does not know");
  }
}

}  // namespace
}  // namespace pinion::conformance
