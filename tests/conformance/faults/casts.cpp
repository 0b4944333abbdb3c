// Every cast, on the host and by the compiler's own conversions. `sim` has only a few.
#include <array>
#include <bit>
#include <cmath>

#include "backend/embedding/elements.h"
#include "tests/conformance/faults/tools.h"

namespace pinion::faults {
namespace {

using embedding::BFloat16;
using embedding::Float16;

constexpr std::array<uint32_t, PINION_TYPE_FLOAT64 + 1> kTypeBytes{0, 1, 1, 1, 2, 4, 8, 2, 2, 4, 8};

long double value_in(PinionType type, uint64_t bits) {
  switch (type) {
    case PINION_TYPE_INT8:
      return static_cast<int8_t>(bits);
    case PINION_TYPE_INT16:
      return static_cast<int16_t>(bits);
    case PINION_TYPE_INT32:
      return static_cast<int32_t>(bits);
    case PINION_TYPE_FLOAT16:
      return embedding::widen(Float16{static_cast<uint16_t>(bits)});
    case PINION_TYPE_BFLOAT16:
      return embedding::widen(BFloat16{static_cast<uint16_t>(bits)});
    case PINION_TYPE_FLOAT32:
      return std::bit_cast<float>(static_cast<uint32_t>(bits));
    case PINION_TYPE_FLOAT64:
      return std::bit_cast<double>(bits);
    default:
      return static_cast<int64_t>(bits);
  }
}

std::vector<std::byte> read_view(const Place& place, const PinionStridedCopy& copy,
                                 const PinionView& view) {
  size_t extent = view.element_bytes;
  for (uint32_t dim = 0; dim < copy.rank; ++dim) {
    extent += (copy.sizes[dim] - 1) * view.strides[dim];
  }
  return place.read(static_cast<const std::byte*>(view.address), extent);
}

void cast_from_dim(const PinionStridedCopy& copy, uint32_t dim, Caster caster, std::byte* to,
                   const std::byte* from) {
  if (dim < copy.rank) {
    for (uint64_t i = 0; i < copy.sizes[dim]; ++i) {
      cast_from_dim(copy, dim + 1, caster, to + (i * copy.to.strides[dim]),
                    from + (i * copy.from.strides[dim]));
    }
    return;
  }
  uint64_t bits = 0;
  std::memcpy(&bits, from, copy.from.element_bytes);
  Cast cast{copy.to.type, copy.from.type, bits, value_in(copy.from.type, bits)};
  caster(cast);
  std::memcpy(to, &cast.to_bits, copy.to.element_bytes);
}

}  // namespace

void Cast::finish() {
  switch (to) {
    case PINION_TYPE_BOOL:
      to_bits = value != 0 ? 1 : 0;
      break;
    case PINION_TYPE_FLOAT16:
      to_bits = embedding::narrow<Float16>(static_cast<float>(value)).bits;
      break;
    case PINION_TYPE_BFLOAT16:
      to_bits = embedding::narrow<BFloat16>(static_cast<float>(value)).bits;
      break;
    case PINION_TYPE_FLOAT32:
      to_bits = std::bit_cast<uint32_t>(static_cast<float>(value));
      break;
    case PINION_TYPE_FLOAT64:
      to_bits = std::bit_cast<uint64_t>(static_cast<double>(value));
      break;
    default:
      to_bits = static_cast<int64_t>(value);
  }
}

void cast_soundly(Cast& cast) {
  cast.finish();
}

void cast_toward_zero(Cast& cast) {
  cast.finish();
  if (cast.to >= PINION_TYPE_FLOAT16 &&
      std::fabs(value_in(cast.to, cast.to_bits)) > std::fabs(cast.value)) {
    --cast.to_bits;
  }
}

PinionStatus copy_by_casts(const Place& place, const PinionStridedCopy& copy, Caster caster) {
  std::vector<std::byte> to = read_view(place, copy, copy.to);
  cast_from_dim(copy, 0, caster, to.data(), read_view(place, copy, copy.from).data());
  place.upload(copy.to.address, to.data(), to.size());
  return PINION_OK;
}

void cast_into(const Place& place, void* to, PinionType to_type, const void* from,
               PinionType from_type, size_t count, Caster caster) {
  const auto view = [](const void* address, PinionType type) {
    return PinionView{const_cast<void*>(address), type, kTypeBytes.at(type), {kTypeBytes.at(type)}};
  };
  copy_by_casts(place,
                {sizeof(PinionStridedCopy), 1, {count}, view(to, to_type), view(from, from_type)},
                caster);
}

void* cast_copy(const Place& place, const void* from, PinionType from_type, PinionType to_type,
                size_t count) {
  void* copy = place.spare(count * kTypeBytes.at(to_type));
  cast_into(place, copy, to_type, from, from_type, count, cast_soundly);
  return copy;
}

}  // namespace pinion::faults
