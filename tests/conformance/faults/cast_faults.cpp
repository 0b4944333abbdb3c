// Wrong conversions in copy_strided.
#include <algorithm>
#include <bit>
#include <cmath>

#include "tests/conformance/faults/tools.h"

namespace pinion::faults {
namespace {

using Wide = long double;
using Spoil = Wide (*)(const Cast&);

// Matches every type in a fault's description.
constexpr PinionType kAny = PINION_TYPE_BYTES;

// A fault in the casts between two types. It changes the value first, or else does the cast itself.
struct WrongCast {
  const char* name;
  PinionType to;
  PinionType from;
  Spoil spoil;
  Caster caster = cast_soundly;
};

WrongCast wrong_cast;

void cast_wrongly(Cast& cast) {
  if ((wrong_cast.to != kAny && wrong_cast.to != cast.to) ||
      (wrong_cast.from != kAny && wrong_cast.from != cast.from)) {
    cast.finish();
    return;
  }
  cast.value = wrong_cast.spoil != nullptr ? wrong_cast.spoil(cast) : cast.value;
  wrong_cast.caster(cast);
}

void add_casts(Faults& faults, const std::string& test, const std::string& rule,
               const std::vector<WrongCast>& casts) {
  for (const WrongCast& cast : casts) {
    faults.push_back({std::string("copy_strided ") + cast.name,
                      {"Optional.Casts" + test, "copy_strided " + rule},
                      [cast](Tables& tables) {
                        wrong_cast = cast;
                        tables.driver.copy_strided = [](int32_t device, PinionStream* stream,
                                                        const PinionStridedCopy* copy) {
                          return copy->to.type == PINION_TYPE_BYTES
                                     ? base().copy_strided(device, stream, copy)
                                     : copy_by_casts({device, stream}, *copy, cast_wrongly);
                        };
                      }});
  }
}

template <class T>
Wide through(const Cast& cast) {
  return static_cast<T>(cast.value);
}

template <class T>
Wide through_integer(const Cast& cast) {
  return static_cast<T>(static_cast<int64_t>(cast.value));
}

template <class T>
Wide read_as(const Cast& cast) {
  return static_cast<T>(cast.from_bits);
}

template <int64_t kLeast, int64_t kMost>
Wide saturated(const Cast& cast) {
  return std::clamp<Wide>(cast.value, kLeast, kMost);
}

template <int kPower>
Wide flushed_below(const Cast& cast) {
  return std::fabs(cast.value) < std::ldexp(Wide{1}, kPower) ? cast.value * 0 : cast.value;
}

// Moves a tie away from zero.
template <int kDigits>
Wide ties_away(const Cast& cast) {
  int power = 0;
  const Wide fraction = std::frexp(cast.value, &power);
  return std::ldexp(std::round(std::ldexp(fraction, kDigits)), power - kDigits);
}

void negative_true(Cast& cast) {
  cast.to_bits = cast.value != 0 ? 0xFF : 0;
}

// A NaN whose payload is low, or all ones, does not survive this.
void round_bits_only(Cast& cast) {
  cast.to_bits = (cast.from_bits + 0x7FFFU + ((cast.from_bits >> 16U) & 1U)) >> 16U;
}

}  // namespace

void add_cast_faults(Faults& faults) {
  constexpr PinionType kBool = PINION_TYPE_BOOL;
  constexpr PinionType kUint8 = PINION_TYPE_UINT8;
  constexpr PinionType kInt8 = PINION_TYPE_INT8;
  constexpr PinionType kInt16 = PINION_TYPE_INT16;
  constexpr PinionType kInt32 = PINION_TYPE_INT32;
  constexpr PinionType kInt64 = PINION_TYPE_INT64;
  constexpr PinionType kHalf = PINION_TYPE_FLOAT16;
  constexpr PinionType kBrain = PINION_TYPE_BFLOAT16;
  constexpr PinionType kSingle = PINION_TYPE_FLOAT32;
  constexpr PinionType kDouble = PINION_TYPE_FLOAT64;
  add_casts(faults, "ToBool", "casts every value but zero",
            {{"makes a bool of the low byte", kBool, kInt16, through_integer<uint8_t>},
             {"makes a bool of the low 32 bits", kBool, kInt64, through_integer<int32_t>},
             {"makes a bool of the whole part", kBool, kSingle,
              [](const Cast& c) { return std::trunc(c.value); }},
             {"makes a bool through float", kBool, kDouble, through<float>},
             {"makes a bool of a half's bits", kBool, kHalf, read_as<uint16_t>},
             {"makes negative numbers false", kBool, kInt8, saturated<0, 1>},
             {"makes NaN false", kBool, kBrain,
              [](const Cast& c) { return std::isnan(c.value) ? 0 : c.value; }},
             {"makes true -1", kBool, kAny, nullptr, negative_true},
             {"copies a byte to a bool", kBool, kUint8, nullptr,
              [](Cast& c) { c.to_bits = c.from_bits; }}});
  add_casts(faults, "BetweenIntegers", "keeps an integer's value",
            {{"widens int8 as unsigned", kAny, kInt8, read_as<uint8_t>},
             {"widens uint8 as signed", kAny, kUint8, read_as<int8_t>},
             {"widens int16 as unsigned", kAny, kInt16, read_as<uint16_t>},
             {"widens int32 as unsigned", kAny, kInt32, read_as<uint32_t>},
             {"widens true to -1", kAny, kBool, [](const Cast& c) { return -c.value; }},
             {"saturates uint8", kUint8, kAny, saturated<0, UINT8_MAX>},
             {"saturates int8", kInt8, kAny, saturated<INT8_MIN, INT8_MAX>},
             {"saturates int16", kInt16, kAny, saturated<INT16_MIN, INT16_MAX>},
             {"saturates int32", kInt32, kAny, saturated<INT32_MIN, INT32_MAX>},
             {"widens int32 through float", kInt64, kInt32, through<float>},
             {"narrows int64 through double", kInt32, kInt64, through<double>}});
  add_casts(faults, "FromFloatsToIntegers", "casts to an integer by dropping",
            {{"rounds to the nearest integer", kAny, kAny,
              [](const Cast& c) { return std::rint(c.value); }},
             {"rounds down to an integer", kInt16, kHalf,
              [](const Cast& c) { return std::floor(c.value); }},
             {"makes an integer through float", kInt32, kDouble, through<float>},
             {"makes int64 through int32", kInt64, kSingle, through_integer<int32_t>},
             {"makes uint8 as int8", kUint8, kSingle, saturated<INT8_MIN, INT8_MAX>},
             {"makes int8 as uint8", kInt8, kBrain, saturated<0, UINT8_MAX>}});
  add_casts(
      faults, "FromIntegersToFloats", "casts an integer to the nearest",
      {{"makes a float of int8 as unsigned", kSingle, kInt8, read_as<uint8_t>},
       {"makes a float of uint8 as signed", kHalf, kUint8, read_as<int8_t>},
       {"makes a float of int64 as unsigned", kSingle, kInt64, read_as<uint64_t>},
       {"makes a float of the low 32 bits", kBrain, kInt64, read_as<int32_t>},
       {"makes a double through float", kDouble, kInt32, through<float>},
       {"makes a float through double", kSingle, kInt64, through<double>},
       {"rounds an integer toward zero", kSingle, kInt32, nullptr, cast_toward_zero},
       {"makes the largest half of a large integer", kHalf, kInt32, saturated<-65504, 65504>}});
  add_casts(faults, "BetweenFloats", "rounds to nearest",
            {{"rounds float16 toward zero", kHalf, kAny, nullptr, cast_toward_zero},
             {"rounds bfloat16 toward zero", kBrain, kAny, nullptr, cast_toward_zero},
             {"rounds float32 toward zero", kSingle, kAny, nullptr, cast_toward_zero},
             {"rounds ties of float16 away", kHalf, kSingle, ties_away<11>},
             {"rounds ties of bfloat16 away", kBrain, kSingle, ties_away<8>},
             {"rounds ties of float32 away", kSingle, kDouble, ties_away<24>},
             {"saturates float16", kHalf, kAny, saturated<-65504, 65504>},
             {"flushes subnormals to float16", kHalf, kSingle, flushed_below<-14>},
             {"flushes subnormals from float16", kSingle, kHalf, flushed_below<-14>},
             {"flushes subnormals to float32", kSingle, kDouble, flushed_below<-126>},
             {"loses the sign of zero", kAny, kAny,
              [](const Cast& c) { return c.value == 0 ? 0 : c.value; }},
             {"reads NaN as infinity", kAny, kHalf,
              [](const Cast& c) { return std::isnan(c.value) ? HUGE_VALL : c.value; }},
             {"reads infinity as a number", kAny, kHalf,
              [](const Cast& c) { return std::isinf(c.value) ? 65536 : c.value; }},
             {"rounds the bits of a NaN", kBrain, kSingle, nullptr, round_bits_only},
             {"copies a double through float", kDouble, kDouble, through<float>},
             {"takes bfloat16 for float16", kHalf, kBrain, nullptr,
              [](Cast& c) { c.to_bits = c.from_bits; }}});
}

}  // namespace pinion::faults
