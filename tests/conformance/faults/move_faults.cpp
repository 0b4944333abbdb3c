// Faults in fill, gather_rows and scatter_rows.
#include <array>

#include "tests/conformance/faults/planter.h"

namespace pinion::faults {
namespace {

struct FillRequest {
  void* to;
  uint64_t bytes;
  std::array<uint8_t, 16> pattern;
};

using Fill = Planter<FillRequest>;
using RowMover = Planter<PinionRows>;

template <size_t kPeriod>
void repeat_pattern_start(Fill::Call& c) {
  for (size_t i = 0; i < c.pattern.size(); ++i) {
    c.pattern[i] = c.pattern[i % kPeriod];
  }
}

void add_fill_faults(Faults& faults) {
  using Call = Fill::Call;
  const Fill p(
      faults, "fill", "Optional", "Fill",
      [](int32_t device, PinionStream* stream, const FillRequest* r) {
        return base().fill(device, stream, r->to, r->bytes, r->pattern.data());
      },
      [](Tables& t) {
        t.driver.fill = [](int32_t device, PinionStream* stream, void* to, size_t bytes,
                           const uint8_t* pattern) {
          FillRequest request{to, bytes, {}};
          std::copy_n(pattern, request.pattern.size(), request.pattern.begin());
          return Fill::entry(device, stream, &request);
        };
      });
  const Verdict basic = p.by("OfAnyRange", "repeats its pattern");
  p.common(basic);
  p.nears("to", &FillRequest::to);
  p.aligns("to", &FillRequest::to, basic);
  p.misses_by("bytes", &FillRequest::bytes, -1, basic);
  p.misses_by("bytes", &FillRequest::bytes, 1, basic);
  p.before("writes whole patterns only", basic, [](Call& c) { c.bytes -= c.bytes % 16; });
  p.before("uses 1 byte of the pattern", basic, repeat_pattern_start<1>);
  p.before("uses 4 bytes of the pattern", basic, repeat_pattern_start<4>);
  p.before("uses 8 bytes of the pattern", basic, repeat_pattern_start<8>);
  p.before("counts the pattern from an aligned address", basic, [](Call& c) {
    std::ranges::rotate(c.pattern, c.pattern.begin() + (reinterpret_cast<uintptr_t>(c.to) % 16));
  });
  const Verdict periodic = p.by("WithAShortPeriod", "repeats its pattern");
  p.before("judges the period by the pattern's start", periodic, [](Call& c) {
    c.pattern[15] = c.pattern[0] == c.pattern[4] ? c.pattern[3] : c.pattern[15];
  });
  p.before("skips a pattern of zeros", periodic,
           [](Call& c) { c.bytes = c.pattern == decltype(c.pattern){} ? 0 : c.bytes; });
  add(faults, "fill reads its pattern after it has returned", p.in_stream_order(), [](Tables& t) {
    t.driver.fill = [](auto... arguments) -> PinionStatus {
      return put_off([=] { base().fill(arguments...); }), PINION_OK;
    };
    catch_up_in_copy(t);
  });
  const Verdict many = p.by_large("FillOfManyBytes", "takes any number of bytes");
  p.cuts("bytes", &FillRequest::bytes, 16, many);
  p.stops_at("bytes", &FillRequest::bytes, kBlocks * 256, many);
  p.stops_at("bytes", &FillRequest::bytes, kBlocks * 1024, many);
  p.cuts("bytes", &FillRequest::bytes, 32, {many.test, many.rule, true});
}

template <void* PinionRows::* kSide>
PinionStatus cut_row_offsets(RowMover::Call& c) {
  const std::vector<int64_t> indices = c.read(c.indices, c.count);
  const int64_t* zero = c.indices;
  c.misread(zero, 1, [](int64_t) { return 0; });
  for (uint64_t i = 0; i < c.count; ++i) {
    if (indices[i] >= 0) {
      RowMover::Call one = c;
      one.table = shifted(c.table, indices[i] * c.row_stride);
      one.packed = shifted(c.packed, i * c.row_bytes);
      one.*kSide = with_short_offset(one.*kSide);
      one.indices = zero;
      one.count = one.row_count = 1;
      one.run();
    }
  }
  return PINION_OK;
}

template <class Narrow>
void cut_indices(RowMover::Call& c) {
  c.misread(c.indices, c.count,
            [](int64_t index) { return index < 0 ? index : static_cast<Narrow>(index); });
}

void add_row_faults(const RowMover& p, const std::string& stem) {
  using Call = RowMover::Call;
  const Verdict basic = p.by("OfEachWidth", "moves the row of each index");
  p.common(basic);
  p.keeps_its_request();
  p.nears("table", &PinionRows::table);
  p.nears("packed", &PinionRows::packed);
  p.nears("indices", &PinionRows::indices);
  p.aligns("table", &PinionRows::table, basic);
  p.aligns("packed", &PinionRows::packed, basic);
  p.misses_by("count", &PinionRows::count, -1, basic);
  p.misses_by("row_bytes", &PinionRows::row_bytes, -1, basic);
  p.misses_by("row_bytes", &PinionRows::row_bytes, 1, basic);
  p.stops_at("row_bytes", &PinionRows::row_bytes, 256, basic);
  p.before("ignores row_stride", basic, [](Call& c) { c.row_stride = c.row_bytes; });
  p.before("counts row_stride in words", basic, [](Call& c) { c.row_stride -= c.row_stride % 4; });
  p.before("moves whole words only", basic,
           [](Call& c) { c.row_bytes -= c.row_bytes > 4 ? c.row_bytes % 4 : 0; });
  p.before("takes a negative index for 0", basic, [](Call& c) {
    c.misread(c.indices, c.count, [](int64_t i) { return std::max<int64_t>(i, 0); });
  });
  p.before("skips only -1", basic, [](Call& c) {
    c.misread(c.indices, c.count, [](int64_t i) { return i == -2 ? 1 : i; });
  });
  p.before("skips index 0", basic, [](Call& c) {
    c.misread(c.indices, c.count, [](int64_t i) { return i == 0 ? -1 : i; });
  });
  p.before("skips the last row", basic, [](Call& c) {
    c.misread(c.indices, c.count,
              [&](int64_t i) { return static_cast<uint64_t>(i) == c.row_count - 1 ? -1 : i; });
  });
  p.before("takes the sign from an index's low half", basic, [](Call& c) {
    c.misread(c.indices, c.count, [](int64_t i) { return static_cast<int32_t>(i); });
  });
  p.before("cuts indices to 8 bits", basic, cut_indices<uint8_t>);

  const Verdict far =
      p.by_large(stem + "OfFarRows", "takes indices, strides and offsets past 32 bits");
  p.before("cuts indices to 16 bits", far, cut_indices<uint16_t>);
  p.before("cuts indices to 32 bits", far, cut_indices<uint32_t>);
  p.cuts("row_stride", &PinionRows::row_stride, 16, far);
  p.cuts("row_stride", &PinionRows::row_stride, 32, far);
  p.instead("finds a row of the table in 32 bits", far, cut_row_offsets<&PinionRows::table>);
  p.instead("finds a packed row in 32 bits", far, cut_row_offsets<&PinionRows::packed>);
  const Verdict many = p.by_large(stem + "OfManyRows", "takes any number of rows");
  p.stops_at("count", &PinionRows::count, kBlocks, many);
  p.stops_at("count", &PinionRows::count, kBlocks * 256, many);
  const Verdict wide = p.by_large(stem + "OfWideRows", "takes rows of any width");
  p.cuts("row_bytes", &PinionRows::row_bytes, 16, wide);
  p.stops_at("row_bytes", &PinionRows::row_bytes, kBlocks * 256, wide);
  p.cuts("row_bytes", &PinionRows::row_bytes, 32, {wide.test, wide.rule, true});
}

}  // namespace

void add_move_faults(Faults& faults) {
  add_fill_faults(faults);
  const RowMover gather(faults, "gather_rows", "Optional", "Gather", base().gather_rows,
                        [](Tables& t) { t.driver.gather_rows = RowMover::entry; });
  add_row_faults(gather, "Gather");
  gather.instead("clears the rows that it skips", gather.by("OfEachWidth", "moves the row"),
                 [](RowMover::Call& c) {
                   c.change(static_cast<uint8_t*>(c.packed), c.count * c.row_bytes,
                            [](uint8_t) { return 0; });
                   return c.run();
                 });
  const RowMover scatter(faults, "scatter_rows", "Optional", "Scatter", base().scatter_rows,
                         [](Tables& t) { t.driver.scatter_rows = RowMover::entry; });
  add_row_faults(scatter, "Scatter");
  scatter.before("gathers", scatter.by("OfEachWidth", "moves the row"),
                 [](RowMover::Call& c) { c.function = base().gather_rows; });
}

}  // namespace pinion::faults
