// copy_strided between every pair of types, at their edge values.
#include <cmath>
#include <iomanip>

#include "tests/conformance/numbers.h"
#include "tests/conformance/trial.h"

namespace pinion::conformance {
namespace {

bool is_cast_of(Exact value, const Format& to, uint64_t bits) {
  if (to.is_floating() && std::isnan(value)) {
    return std::isnan(to.value_of(bits));
  }
  // PyTorch reaches its 16-bit types through float: always from integers, and in some releases
  // from double.
  const bool is_half = to.is_floating() && to.bytes == 2;
  return bits == to.bits_of(value) || (is_half && bits == to.bits_of(kFloat.rounded(value)));
}

// `step` is the distance between the target's elements. Returns false if the driver declines.
bool check_cast(const Format& to, const Format& from, const std::vector<uint64_t>& edges,
                uint64_t step, const std::string& promise) {
  Bytes source(edges.size() * from.bytes);
  for (size_t i = 0; i < edges.size(); ++i) {
    from.store(source, i, edges[i]);
  }
  Bytes expected = random_bytes(edges.size() * step * to.bytes, 1);
  Trial trial("copy_strided", step == 1 ? Setting::kAligned : Setting::kUnaligned);
  uint8_t* target = trial.output(expected, to.bytes);
  const PinionStridedCopy copy{.struct_size = sizeof(PinionStridedCopy),
                               .rank = 1,
                               .sizes = {edges.size()},
                               .to = {target, to.type, to.bytes, {step * to.bytes}},
                               .from = {const_cast<uint8_t*>(trial.input(source, from.bytes)),
                                        from.type,
                                        from.bytes,
                                        {from.bytes}}};
  if (!trial.run(copy, api().copy_strided)) {
    return false;
  }
  const Bytes actual = trial.result(target);
  for (size_t i = 0; i < edges.size(); ++i) {
    const Exact value = from.value_of(edges[i]);
    const uint64_t bits = to.load(actual, i * step);
    if (!is_cast_of(value, to, bits)) {
      ADD_FAILURE() << std::setprecision(20) << "the " << from.name << " " << value
                    << " became the " << to.name << " " << to.value_of(bits) << ", not "
                    << to.rounded(value) << "\n"
                    << trial.rule(promise);
      return true;
    }
    to.store(expected, i * step, bits);
  }
  EXPECT_TRUE(same(actual, expected)) << trial.rule("writes nothing between the target's elements");
  return true;
}

// Checks each pair of types for which chosen(to, from) holds.
void check_casts(bool (*chosen)(const Format&, const Format&), const std::string& promise) {
  bool handled = false;
  for (const Format& from : kFormats) {
    const std::vector<uint64_t> edges = from.edges();
    for (const Format& to : kFormats) {
      if (!chosen(to, from)) {
        continue;
      }
      SCOPED_TRACE(testing::Message() << from.name << " to " << to.name);
      std::vector<uint64_t> defined = edges;
      std::erase_if(defined, [&](uint64_t bits) {
        return from.is_floating() && !to.can_take(from.value_of(bits));
      });
      handled |= check_cast(to, from, defined, 1, promise);
      handled |= check_cast(to, from, defined, 3, promise);
    }
  }
  skip_unless(handled, "the driver does none of these casts");
}

bool is_integer(const Format& format) {
  return !format.is_bool() && !format.is_floating();
}

TEST(Optional, CastsToBool) {
  check_casts([](const Format& to, const Format&) { return to.is_bool(); },
              "casts every value but zero to the bool 1");
}

TEST(Optional, CastsBetweenIntegers) {
  check_casts(
      [](const Format& to, const Format& from) { return is_integer(to) && !from.is_floating(); },
      "keeps an integer's value, or its low bits if it does not fit");
}

TEST(Optional, CastsFromFloatsToIntegers) {
  check_casts(
      [](const Format& to, const Format& from) { return is_integer(to) && from.is_floating(); },
      "casts to an integer by dropping the fraction");
}

TEST(Optional, CastsFromIntegersToFloats) {
  check_casts(
      [](const Format& to, const Format& from) { return to.is_floating() && !from.is_floating(); },
      "casts an integer to the nearest floating-point value, ties to even");
}

TEST(Optional, CastsBetweenFloats) {
  check_casts(
      [](const Format& to, const Format& from) { return to.is_floating() && from.is_floating(); },
      "rounds to nearest, ties to even, and keeps signs, subnormals, infinities and NaN");
}

}  // namespace
}  // namespace pinion::conformance
