// Faults in the embedding extension's functions.
#include <cmath>

#include "tests/conformance/faults/planter.h"

namespace pinion::faults {
namespace {

using Pool = PinionEmbeddingPool;
using Step = PinionEmbeddingStep;
using Pooler = Planter<Pool>;
using Stepper = Planter<Step>;

constexpr PinionType kFloat = PINION_TYPE_FLOAT32;

template <class Narrow, class Call>
void cut_rows(Call& c) {
  c.misread(c.rows, c.count, [&](int64_t row) {
    return static_cast<uint64_t>(row) < c.row_count ? static_cast<Narrow>(row) : row;
  });
}

// A copy of some floats that has been through float16.
void* through_half(const Place& place, const void* floats, size_t count) {
  const void* halves = cast_copy(place, floats, kFloat, PINION_TYPE_FLOAT16, count);
  return cast_copy(place, halves, PINION_TYPE_FLOAT16, kFloat, count);
}

template <PinionType kType>
PinionStatus pool_toward_zero(Pooler::Call& c) {
  if (c.type != kType) {
    return c.run();
  }
  void* out = std::exchange(c.out, c.spare(c.bags * c.width * sizeof(float)));
  c.table =
      cast_copy(c, c.table, kType, c.type = kFloat, ((c.row_count - 1) * c.row_stride) + c.width);
  const PinionStatus status = c.run();
  return cast_into(c, out, kType, c.out, kFloat, c.bags * c.width, cast_toward_zero), status;
}

template <PinionType kType>
PinionStatus step_toward_zero(Stepper::Call& c) {
  if (c.type != kType) {
    return c.run();
  }
  void* weight =
      std::exchange(c.weight, cast_copy(c, c.weight, kType, kFloat, c.row_count * c.width));
  c.gradient = cast_copy(c, c.gradient, kType, c.type = kFloat, c.count * c.width);
  const PinionStatus status = c.run();
  return cast_into(c, weight, kType, c.weight, kFloat, c.row_count * c.width, cast_toward_zero),
         status;
}

PinionStatus add_backwards(Pooler::Call& c) {
  if (c.offsets != nullptr && c.weights == nullptr) {
    std::vector<int64_t> rows = c.read(c.rows, c.count);
    const std::vector<int64_t> offsets = c.read(c.offsets, c.bags + 1);
    for (uint64_t bag = 0; bag < c.bags; ++bag) {
      std::reverse(rows.begin() + offsets[bag], rows.begin() + offsets[bag + 1]);
    }
    c.misread(c.rows, c.count, [&, i = size_t{0}](int64_t) mutable { return rows[i++]; });
  }
  return c.run();
}

template <int64_t kLongest>
void shorten_last_bag(Pooler::Call& c) {
  if (c.offsets != nullptr) {
    const int64_t start = c.read(c.offsets + c.bags - 1, 1)[0];
    c.misread(c.offsets, c.bags + 1,
              [&](int64_t offset) { return std::min(offset, start + kLongest); });
  }
}

void add_pool_faults(Faults& faults) {
  using Call = Pooler::Call;
  const Pooler p(faults, "pool", "Embedding", "Pool", sound().embedding.pool,
                 [](Tables& t) { t.embedding.pool = Pooler::entry; });
  const Verdict copies = p.by("Copies", "without offsets copies each row");
  const Verdict sums = p.by("Sums", "sums the rows of each bag");
  const Verdict weighs = p.by("Weighs", "sums the rows of each bag");
  const Verdict counts = p.by("TakesMeans", "counts the rows in each mean");
  p.common(copies);
  p.keeps_its_request();
  p.nears("table", &Pool::table);
  p.nears("rows", &Pool::rows);
  p.nears("offsets", &Pool::offsets);
  p.nears("weights", &Pool::weights);
  p.nears("divisors", &Pool::divisors);
  p.nears("out", &Pool::out);
  p.aligns("table", &Pool::table, copies);
  p.aligns("rows", &Pool::rows, copies);
  p.aligns("out", &Pool::out, copies);
  p.aligns("weights", &Pool::weights, weighs);
  p.aligns("divisors", &Pool::divisors, counts);
  p.misses_by("width", &Pool::width, -1, copies);
  p.stops_at("width", &Pool::width, 64, sums);
  p.misses_by("bags", &Pool::bags, -1, sums);
  p.misses_by("row_count", &Pool::row_count, -1, sums);
  p.misses_by("row_count", &Pool::row_count, 1, sums);
  p.before("ignores row_stride", copies,
           [](Call& c) { c.row_stride = std::min(c.row_stride, c.width); });
  p.before("takes a zero stride for a dense one", copies,
           [](Call& c) { c.row_stride = c.row_stride == 0 ? 1 : c.row_stride; });
  p.before("takes a negative row for 0", copies, [](Call& c) {
    c.misread(c.rows, c.count, [](int64_t row) { return std::max<int64_t>(row, 0); });
  });
  p.before("skips row 0", copies, [](Call& c) {
    c.misread(c.rows, c.count, [](int64_t row) { return row == 0 ? -1 : row; });
  });
  p.before("checks the low half of a row", copies, [](Call& c) {
    c.misread(c.rows, c.count, [](int64_t row) { return static_cast<int32_t>(row); });
  });
  p.before("takes bfloat16 for float16", sums,
           [](Call& c) { c.type = c.type == PINION_TYPE_BFLOAT16 ? PINION_TYPE_FLOAT16 : c.type; });
  p.before("starts the first bag at 0", sums, [](Call& c) {
    c.misread(c.offsets, c.bags + 1, [i = 0](int64_t at) mutable { return i++ == 0 ? 0 : at; });
  });
  p.before("ends the last bag at count", sums, [](Call& c) {
    c.misread(c.offsets, c.bags + 1, [&, i = size_t{0}](int64_t at) mutable {
      return i++ == c.bags ? static_cast<int64_t>(c.count) : at;
    });
  });
  p.before("ignores weights", weighs, [](Call& c) { c.weights = nullptr; });
  p.before("keeps weights as halves", weighs, [](Call& c) {
    c.weights = c.weights != nullptr ? through_half(c, c.weights, c.count) : nullptr;
  });
  p.before("ignores divisors", p.by("TakesMeans", "sums the rows"),
           [](Call& c) { c.divisors = nullptr; });
  p.before("does not report divisors", counts,
           [](Call& c) { c.divisors = c.spare(c.bags * sizeof(float)); });
  p.after("reports 0 for an empty bag", counts,
          [](Call& c) { c.upload(c.divisors, "\0\0\0", sizeof(float)); });
  p.instead("rounds float16 toward zero", sums, pool_toward_zero<PINION_TYPE_FLOAT16>);
  p.instead("rounds bfloat16 toward zero", sums, pool_toward_zero<PINION_TYPE_BFLOAT16>);
  p.instead("adds in another order", p.by("Sums", "adds in order"), add_backwards);
  p.after("needs more scratch", p.by("Sums", "writes nothing but"), [](Call& c) {
    c.upload(shifted(c.scratch, 2 * ((c.count / PINION_POOL_CHUNK) + 1) * c.width * sizeof(float)),
             "more", 4);
  });
  p.before("takes an unknown type for float", p.by("Declines", "declines a type"),
           [](Call& c) { c.type = std::min(c.type, kFloat); });

  const Verdict far = p.by_large("PoolOfFarRows", "takes rows, strides and offsets past 32 bits");
  p.cuts("row_stride", &Pool::row_stride, 16, far);
  p.cuts("row_stride", &Pool::row_stride, 30, far);
  p.cuts("row_stride", &Pool::row_stride, 32, far);
  p.cuts("row_count", &Pool::row_count, 32, far);
  p.before("cuts rows to 16 bits", far, cut_rows<uint16_t>);
  p.before("cuts rows to 32 bits", far, cut_rows<uint32_t>);
  const Verdict many = p.by_large("PoolOfManyBags", "takes any number of bags");
  p.stops_at("bags", &Pool::bags, kBlocks, many);
  p.stops_at("bags", &Pool::bags, kBlocks * 256, many);
  p.before("stops at 65535 chunks of a bag",
           p.by_large("PoolOfALongBag", "takes bags of any length"),
           shorten_last_bag<kBlocks * PINION_POOL_CHUNK>);
  const Verdict wide = p.by_large("PoolOfWideRows", "takes rows of any width");
  p.stops_at("width", &Pool::width, kBlocks, wide);
  p.stops_at("width", &Pool::width, kBlocks * 256, wide);
}

void add_step_faults(Faults& faults) {
  using Call = Stepper::Call;
  const Stepper p(faults, "step", "Embedding", "Step", sound().embedding.step,
                  [](Tables& t) { t.embedding.step = Stepper::entry; });
  const Verdict sgd = p.by("BySgd", "updates its rows");
  const Verdict adagrad = p.by("ByAdagrad", "updates its rows");
  const Verdict adam = p.by("ByAdam", "updates its rows");
  const Verdict squares = p.by("ByAdam", "updates `squares`");
  const Verdict averages = p.by("ByAdam", "updates `averages`");
  p.common(sgd);
  p.keeps_its_request();
  p.nears("weight", &Step::weight);
  p.nears("squares", &Step::squares);
  p.nears("averages", &Step::averages);
  p.nears("rows", &Step::rows);
  p.nears("gradient", &Step::gradient);
  p.aligns("weight", &Step::weight, sgd);
  p.aligns("gradient", &Step::gradient, sgd);
  p.aligns("squares", &Step::squares, squares);
  p.aligns("averages", &Step::averages, averages);
  p.misses_by("count", &Step::count, -1, sgd);
  p.misses_by("width", &Step::width, -1, sgd);
  p.stops_at("width", &Step::width, 1024, sgd);
  p.before("ignores rows", sgd, [](Call& c) { c.rows = nullptr; });
  p.before("needs rows", sgd, [](Call& c) { c.count = c.rows != nullptr ? c.count : 0; });
  p.before("ignores learning_rate", sgd, [](Call& c) { c.learning_rate = 1; });
  p.before("climbs the gradient", sgd, [](Call& c) { c.learning_rate = -c.learning_rate; });
  p.before("ignores decay", sgd, [](Call& c) { c.decay = 1; });
  p.before("decays after the step", sgd, [](Call& c) { c.learning_rate *= c.decay; });
  p.before("ignores eps", adagrad, [](Call& c) { c.eps = 1e-8; });
  p.before("ignores beta1", averages, [](Call& c) { c.beta1 = 0.9; });
  p.before("ignores beta2", squares, [](Call& c) { c.beta2 = 0.999; });
  p.before("swaps the betas", adam, [](Call& c) { std::swap(c.beta1, c.beta2); });
  p.before("takes Adagrad for SGD", adagrad, [](Call& c) { c.rule = PINION_STEP_SGD; });
  p.before("takes Adagrad for row-wise", adagrad,
           [](Call& c) { c.rule = PINION_STEP_ROW_WISE_ADAGRAD; });
  p.before("takes Adam for Adagrad", adam, [](Call& c) { c.rule = PINION_STEP_ADAGRAD; });
  p.before("takes bfloat16 for float16", sgd,
           [](Call& c) { c.type = c.type == PINION_TYPE_BFLOAT16 ? PINION_TYPE_FLOAT16 : c.type; });
  p.before("does not store a row's squares", p.by("ByRowWise", "updates `squares`"),
           [](Call& c) { c.squares = cast_copy(c, c.squares, kFloat, kFloat, c.row_count); });
  p.before("does not store averages", averages, [](Call& c) {
    c.averages = cast_copy(c, c.averages, kFloat, kFloat, c.row_count * c.width);
  });
  p.after("keeps squares as halves", squares, [](Call& c) {
    const size_t count = c.row_count * c.width;
    cast_into(c, c.squares, kFloat, through_half(c, c.squares, count), kFloat, count, cast_soundly);
  });
  p.after("clears the gradient", p.by("BySgd", "writes nothing but"),
          [](Call& c) { c.upload(c.gradient, "\0", 2); });
  p.instead("rounds float16 toward zero", sgd, step_toward_zero<PINION_TYPE_FLOAT16>);
  p.instead("rounds bfloat16 toward zero", sgd, step_toward_zero<PINION_TYPE_BFLOAT16>);
  const Verdict rounding = p.by("Rounds", "rounds stochastically");
  p.before("ignores rounding_seed", rounding, [](Call& c) { c.rounding_seed = 0; });
  p.before("has one rounding_seed", rounding,
           [](Call& c) { c.rounding_seed = c.rounding_seed != 0 ? 1 : 0; });
  const Verdict unknown = p.by("Declines", "declines a type or a rule");
  p.before("takes an unknown type for float", unknown,
           [](Call& c) { c.type = std::min(c.type, kFloat); });
  p.before("takes an unknown rule for Adam", unknown,
           [](Call& c) { c.rule = std::min<PinionStepRule>(c.rule, PINION_STEP_ADAM); });

  const Verdict far = p.by_large("StepOfFarRows", "takes rows and offsets past 32 bits");
  p.before("cuts rows to 16 bits", far, cut_rows<uint16_t>);
  p.before("cuts rows to 32 bits", far, cut_rows<uint32_t>);
  p.before("finds a row's bytes in 32 bits", far, [](Call& c) {
    c.misread(c.rows, c.count, [&](int64_t row) {
      return static_cast<uint32_t>(row * c.width * sizeof(float)) / c.width / sizeof(float);
    });
  });
  const Verdict many = p.by_large("StepOfManyRows", "takes any number of rows");
  p.stops_at("count", &Step::count, kBlocks, many);
  p.stops_at("count", &Step::count, kBlocks * 32, many);
  const Verdict wide = p.by_large("StepOfWideRows", "takes rows of any width");
  p.stops_at("width", &Step::width, kBlocks, wide);
  p.stops_at("width", &Step::width, kBlocks * 256, wide);
}

void add_expand_faults(Faults& faults) {
  using Expand = PinionEmbeddingExpand;
  using Call = Planter<Expand>::Call;
  const Planter<Expand> p(faults, "expand", "Embedding", "Expand", sound().embedding.expand,
                          [](Tables& t) { t.embedding.expand = Planter<Expand>::entry; });
  const Verdict exact = p.by("Rows", "gives exactly");
  p.common(exact);
  p.keeps_its_request();
  p.nears("table", &Expand::table);
  p.nears("rows", &Expand::rows);
  p.nears("out", &Expand::out);
  p.aligns("table", &Expand::table, exact);
  p.misses_by("count", &Expand::count, -1, exact);
  p.misses_by("row_count", &Expand::row_count, -1, exact);
  p.before("fills with zeros", exact, [](Call& c) { c.fill = 0; });
  p.before("takes bfloat16 for float16", exact,
           [](Call& c) { c.type = c.type == PINION_TYPE_BFLOAT16 ? PINION_TYPE_FLOAT16 : c.type; });
  p.before("cuts rows to 32 bits", exact, [](Call& c) {
    if (c.rows != nullptr) {
      c.misread(c.rows, c.count, [](int64_t row) { return int64_t{static_cast<int32_t>(row)}; });
    }
  });
  p.before("takes any other bits for 4", p.by("Declines", "declines a type or a number"),
           [](Call& c) { c.bits = c.bits == 8 ? 8 : 4; });
  p.before("cuts rows to 16 bits", p.by_large("ExpandOfFarRows", "takes offsets past 32 bits"),
           cut_rows<uint16_t>);
  p.stops_at("count", &Expand::count, kBlocks,
             p.by_large("ExpandOfManyAndWideRows", "takes any number of rows"));
}

void add_initialize_faults(Faults& faults) {
  using Initialize = PinionEmbeddingInitialize;
  using Call = Planter<Initialize>::Call;
  const Planter<Initialize> p(
      faults, "initialize", "Embedding", "Initialize", sound().embedding.initialize,
      [](Tables& t) { t.embedding.initialize = Planter<Initialize>::entry; });
  const Verdict exact = p.by("Rows", "gives the CPU's numbers");
  p.common(exact);
  p.keeps_its_request();
  p.nears("keys", &Initialize::keys);
  p.nears("out", &Initialize::out);
  p.aligns("out", &Initialize::out, exact);
  p.misses_by("count", &Initialize::count, -1, exact);
  p.stops_at("width", &Initialize::width, 1024, exact);
  p.cuts("seed", &Initialize::seed, 32, exact);
  p.before("cuts keys to 32 bits", exact, [](Call& c) {
    c.misread(c.keys, c.count, [](uint64_t key) { return key % (uint64_t{1} << 32U); });
  });
  p.before("ignores uniform", exact, [](Call& c) { c.uniform = 0; });
  p.before("ignores shift", exact, [](Call& c) { c.shift = 0; });
  p.before("is wrong in the last bit", exact,
           [](Call& c) { c.scale = std::nextafter(c.scale, 1.0F); });
  p.before("takes an unknown type for float", p.by("Declines", "declines a type"),
           [](Call& c) { c.type = std::min(c.type, kFloat); });
  p.stops_at("count", &Initialize::count, kBlocks,
             p.by_large("InitializeManyRows", "takes any number of rows"));
}

}  // namespace

void add_embedding_faults(Faults& faults) {
  add_pool_faults(faults);
  add_step_faults(faults);
  add_expand_faults(faults);
  add_initialize_faults(faults);
}

}  // namespace pinion::faults
