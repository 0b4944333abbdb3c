// Faults in how copy_strided walks its shapes.
#include <numeric>

#include "tests/conformance/faults/planter.h"

namespace pinion::faults {
namespace {

using Strided = Planter<PinionStridedCopy>;

template <uint32_t kMost>
void drop_dimensions(Strided::Call& c) {
  c.rank = std::min(c.rank, kMost);
}

template <uint32_t kBytes>
void move_half_of(Strided::Call& c) {
  if (c.to.type == PINION_TYPE_BYTES && c.to.element_bytes == kBytes) {
    c.to.element_bytes = c.from.element_bytes = kBytes / 2;
  }
}

template <PinionView PinionStridedCopy::* kSide>
void take_as_dense(Strided::Call& c) {
  uint64_t stride = (c.*kSide).element_bytes;
  for (uint32_t dim = c.rank; dim-- > 0; stride *= c.sizes[dim]) {
    (c.*kSide).strides[dim] = stride;
  }
}

template <PinionView PinionStridedCopy::* kSide, class Narrow>
void cut_strides(Strided::Call& c) {
  for (uint64_t& stride : (c.*kSide).strides) {
    stride = static_cast<Narrow>(stride);
  }
}

// Each stride fits 32 bits, and the sum of their products wraps round.
template <PinionView PinionStridedCopy::* kSide>
PinionStatus cut_offsets(Strided::Call& c) {
  if (c.rank != 1 || c.sizes[0] > 100) {
    return c.run();
  }
  for (uint64_t i = 0; i < c.sizes[0]; ++i) {
    Strided::Call one = c;
    one.rank = 0;
    one.to.address = shifted(c.to.address, i * c.to.strides[0]);
    one.from.address = shifted(c.from.address, i * c.from.strides[0]);
    (one.*kSide).address = with_short_offset((one.*kSide).address);
    one.run();
  }
  return PINION_OK;
}

template <uint32_t kDim>
void stop_dimension(Strided::Call& c) {
  c.sizes[kDim] = std::min(c.sizes[kDim], kBlocks);
}

template <uint64_t kMost>
void stop_elements(Strided::Call& c) {
  if (c.rank > 0) {
    const uint64_t inner =
        std::accumulate(c.sizes + 1, c.sizes + c.rank, uint64_t{1}, std::multiplies());
    c.sizes[0] = std::min(c.sizes[0], kMost / inner);
  }
}

}  // namespace

void add_strided_faults(Faults& faults) {
  using Call = Strided::Call;
  constexpr auto kTo = &PinionStridedCopy::to;
  constexpr auto kFrom = &PinionStridedCopy::from;
  const Strided p(faults, "copy_strided", "Optional", "StridedCopy", base().copy_strided,
                  [](Tables& t) { t.driver.copy_strided = Strided::entry; });
  const Verdict sizes = p.by("OfEachElementSize", "moves elements of");
  const Verdict ranks = p.by("OfEachRank", "follows both sides' strides");
  p.common(sizes);
  p.keeps_its_request();
  p.instead("declines after writing", p.by("OfEachElementSize", "writes nothing when it declines"),
            [](Call& c) -> PinionStatus { return c.run(), PINION_UNSUPPORTED; });
  p.before("halves 2-byte elements", sizes, move_half_of<2>);
  p.before("halves 8-byte elements", sizes, move_half_of<8>);
  p.before("halves 16-byte elements", sizes, move_half_of<16>);
  p.before("moves 4-byte elements as floats", sizes, [](Call& c) {
    if (c.to.element_bytes == 4 && c.to.type == PINION_TYPE_BYTES) {
      c.to.type = c.from.type = PINION_TYPE_FLOAT32;
    }
  });
  p.before("aligns the target", sizes,
           [](Call& c) { c.to.address = rounded_down(c.to.address, 16); });
  p.before("aligns the source", sizes,
           [](Call& c) { c.from.address = rounded_down(c.from.address, 16); });
  p.before("leaves out the last of a dimension", sizes,
           [](Call& c) { c.sizes[0] -= c.sizes[0] > 1 ? 1 : 0; });
  p.before("rounds a run up to whole vectors", p.by("OfEachElementSize", "writes nothing but"),
           [](Call& c) { c.sizes[0] += c.rank == 1 ? -c.sizes[0] % 4 : 0; });
  p.instead("does nothing at rank 0", ranks,
            [](Call& c) { return c.rank == 0 ? PinionStatus{PINION_OK} : c.run(); });
  p.before("has 3 dimensions", ranks, drop_dimensions<3>);
  p.before("has 4 dimensions", ranks, drop_dimensions<4>);
  p.before("has 7 dimensions", ranks, drop_dimensions<7>);
  p.before("ignores the target's strides", ranks, take_as_dense<kTo>);
  p.before("ignores the source's strides", ranks, take_as_dense<kFrom>);
  p.before("takes a zero stride for a dense one", p.by("WithZeroStrides", "repeats an element"),
           [](Call& c) {
             if (c.rank > 0 && c.from.strides[c.rank - 1] == 0) {
               c.from.strides[c.rank - 1] = c.from.element_bytes;
             }
           });
  p.before("cuts the target's offset to 32 bits", p.at_far_offsets(),
           [](Call& c) { c.to.address = with_short_offset(c.to.address); });
  p.before("cuts the source's offset to 32 bits", p.at_far_offsets(),
           [](Call& c) { c.from.address = with_short_offset(c.from.address); });

  const Verdict far =
      p.by_large("StridedCopyWithFarStrides", "takes strides and offsets past 32 bits");
  p.before("cuts the target's strides to 16 bits", far, cut_strides<kTo, uint16_t>);
  p.before("cuts the target's strides to 32 bits", far, cut_strides<kTo, uint32_t>);
  p.before("cuts the source's strides to 16 bits", far, cut_strides<kFrom, uint16_t>);
  p.before("cuts the source's strides to 32 bits", far, cut_strides<kFrom, uint32_t>);
  p.instead("multiplies the target's strides in 32 bits", far, cut_offsets<kTo>);
  p.instead("multiplies the source's strides in 32 bits", far, cut_offsets<kFrom>);

  const Verdict each =
      p.by_large("StridedCopyWithEachDimensionLong", "takes any size in any dimension");
  p.before("stops at 65535 in dimension 0", each, stop_dimension<0>);
  p.before("stops at 65535 in dimension 1", each, stop_dimension<1>);
  p.before("stops at 65535 in dimension 2", each, stop_dimension<2>);
  p.before("stops at 65535 in dimension 3", each, stop_dimension<3>);
  p.before("stops at 65535 in dimension 7", each, stop_dimension<7>);
  Verdict many = p.by_large("StridedCopyOfManyElements", "takes any number of elements");
  p.before("stops at 65535 blocks of 256 elements", many, stop_elements<kBlocks * 256>);
  p.before("stops at 65535 blocks of 1024 elements", many, stop_elements<kBlocks * 1024>);
  many.exhaustive = true;
  p.before("cuts a size to 32 bits", many,
           [](Call& c) { c.sizes[0] = static_cast<uint32_t>(c.sizes[0]); });
}

}  // namespace pinion::faults
