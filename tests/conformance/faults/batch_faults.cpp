// Faults in the embedding extension's batches.
#include <deque>

#include "tests/conformance/faults/planter.h"

namespace pinion::faults {
namespace {

// Gives the call changed copies of its requests. change(request, first) also gets the first one.
template <class Call, class Change>
void change_each(Call& c, const Change& change) {
  using Request = std::remove_cvref_t<decltype(**c.requests)>;
  static std::deque<Request> copies;
  static std::vector<const Request*> addresses;
  addresses.clear();
  for (uint64_t i = 0; i < c.count; ++i) {
    change(copies.emplace_back(*c.requests[i]), *c.requests[0]);
    addresses.push_back(&copies.back());
  }
  c.requests = addresses.data();
}

// Plants the faults that any batch can have, and returns the verdict on a wrong request.
template <class Batch>
Verdict add_faults_of_any_batch(const Planter<Batch>& p) {
  const Verdict each = p.by("Tables", "does each request");
  p.common(each);
  p.keeps_its_request();
  p.stops_at("count", &Batch::count, 1, each);
  p.misses_by("count", &Batch::count, -1, each);
  for (const uint64_t most : {32, 128}) {
    p.stops_at("count", &Batch::count, most, p.by("InALongBatch", "does each request"));
  }
  return each;
}

void add_find_faults(Faults& faults) {
  using Finder = Planter<PinionEmbeddingFinds>;
  using Call = Finder::Call;
  const Finder p(faults, "find_many", "Embedding", "FindMany", sound().embedding.find_many,
                 [](Tables& t) { t.embedding.find_many = Finder::entry; });
  const Verdict each = add_faults_of_any_batch(p);
  p.before("ignores valid", each,
           [](Call& c) { change_each(c, [](auto& own, const auto&) { own.valid = nullptr; }); });
  p.before("searches the first table", each, [](Call& c) {
    change_each(c, [](auto& own, const auto& first) {
      own.table = first.table;
      own.bucket_count = first.bucket_count;
    });
  });
  p.before("gives each the first count", each, [](Call& c) {
    change_each(c,
                [](auto& own, const auto& first) { own.count = std::min(own.count, first.count); });
  });
  p.before("cuts the offset of rows to 32 bits", p.at_far_offsets(), [](Call& c) {
    change_each(c, [](auto& own, const auto&) {
      own.rows = static_cast<int64_t*>(with_short_offset(own.rows));
    });
  });
}

void add_pools_faults(Faults& faults) {
  using Pooler = Planter<PinionEmbeddingPools>;
  using Call = Pooler::Call;
  const Pooler p(faults, "pool_many", "Embedding", "PoolMany", sound().embedding.pool_many,
                 [](Tables& t) { t.embedding.pool_many = Pooler::entry; });
  const Verdict each = add_faults_of_any_batch(p);
  p.before("ignores out_stride", each, [](Call& c) { c.out_stride = 0; });
  p.misses_by("out_stride", &PinionEmbeddingPools::out_stride, -1, each);
  p.before("gives each the first width", each, [](Call& c) {
    change_each(c,
                [](auto& own, const auto& first) { own.width = std::min(own.width, first.width); });
  });
  p.before("weighs only if the first does", each, [](Call& c) {
    change_each(c, [](auto& own, const auto& first) {
      own.weights = first.weights != nullptr ? own.weights : nullptr;
    });
  });
  p.before("takes means only if the first does", each, [](Call& c) {
    change_each(c, [](auto& own, const auto& first) {
      own.divisors = first.divisors != nullptr ? own.divisors : nullptr;
    });
  });
  p.before("cuts the offset of a table to 32 bits", p.at_far_offsets(), [](Call& c) {
    change_each(c, [](auto& own, const auto&) { own.table = with_short_offset(own.table); });
  });
  p.before("takes an unknown type for float", p.by("Declines", "declines a type"), [](Call& c) {
    change_each(c, [](auto& own, const auto&) {
      own.type = std::min<PinionType>(own.type, PINION_TYPE_FLOAT32);
    });
  });
}

void add_steps_faults(Faults& faults) {
  using Stepper = Planter<PinionEmbeddingSteps>;
  using Call = Stepper::Call;
  const Stepper p(faults, "step_many", "Embedding", "StepMany", sound().embedding.step_many,
                  [](Tables& t) { t.embedding.step_many = Stepper::entry; });
  const Verdict each = add_faults_of_any_batch(p);
  p.before("gives each the first learning_rate", each, [](Call& c) {
    change_each(c, [](auto& own, const auto& first) { own.learning_rate = first.learning_rate; });
  });
  p.before("gives each the first decay", each, [](Call& c) {
    change_each(c, [](auto& own, const auto& first) { own.decay = first.decay; });
  });
  p.before("gives each the first count", each, [](Call& c) {
    change_each(c,
                [](auto& own, const auto& first) { own.count = std::min(own.count, first.count); });
  });
  p.before("cuts the offset of a weight to 32 bits", p.at_far_offsets(), [](Call& c) {
    change_each(c, [](auto& own, const auto&) { own.weight = with_short_offset(own.weight); });
  });
  p.before("takes an unknown rule for Adam", p.by("Declines", "declines a type or a rule"),
           [](Call& c) {
             change_each(c, [](auto& own, const auto&) {
               own.rule = std::min<PinionStepRule>(own.rule, PINION_STEP_ADAM);
             });
           });
}

}  // namespace

void add_batch_faults(Faults& faults) {
  add_find_faults(faults);
  add_pools_faults(faults);
  add_steps_faults(faults);
}

}  // namespace pinion::faults
