// Faults in the hash extension's lookup.
#include "backend/hash/layout.h"
#include "tests/conformance/faults/planter.h"

namespace pinion::faults {
namespace {

using Lookup = PinionHashLookup;
using Finder = Planter<Lookup>;

template <void (*kEdit)(hash::Bucket&)>
void misread_buckets(Finder::Call& c) {
  const auto* lines = static_cast<const hash::Bucket*>(c.table);
  c.misread(lines, 1 + c.bucket_count, [](hash::Bucket line) { return line; });
  c.change(lines + 1, c.bucket_count, [](hash::Bucket bucket) { return kEdit(bucket), bucket; });
  c.table = lines;
}

void revive(hash::Bucket& bucket) {
  bucket.state |= hash::taken_slots(bucket.state);
}
void end_probes(hash::Bucket& bucket) {
  bucket.state &= ~hash::kOverflowBits;
}
void hide_last_slot(hash::Bucket& bucket) {
  bucket.state &= ~(1U << (hash::kSlots - 1));
}

template <size_t kPeriod>
void repeat_fill_start(Finder::Call& c) {
  for (size_t i = 0; i < sizeof(c.fill); ++i) {
    c.fill[i] = c.fill[i % kPeriod];
  }
}

// From the first byte for which kEnds(byte, bytes before it) holds, a string reads as zeros.
template <bool (*kEnds)(uint8_t, int64_t)>
void end_strings(Finder::Call& c) {
  for (const auto& [text, count] :
       {std::pair(&c.key_text, c.row_count), {&c.query_text, c.count}}) {
    if (text->ends != nullptr) {
      const std::vector<int64_t> ends = c.read(text->ends, count);
      int64_t position = 0;
      int64_t start = 0;
      bool ended = false;
      c.misread(text->bytes, text->byte_count, [&](uint8_t byte) {
        if (std::ranges::binary_search(ends, position)) {
          start = position;
          ended = false;
        }
        ended |= kEnds(byte, position++ - start);
        return ended ? 0 : byte;
      });
    }
  }
}

bool is_nul(uint8_t byte, int64_t /*before*/) {
  return byte == 0;
}
bool is_late(uint8_t /*byte*/, int64_t before) {
  return before >= 256;
}

}  // namespace

void add_lookup_faults(Faults& faults) {
  using Call = Finder::Call;
  const Finder p(faults, "hash lookup", "Hash", "Lookup", sound().hash.lookup,
                 [](Tables& t) { t.hash.lookup = Finder::entry; });
  const Verdict finds = p.by("Finds", "gives each valid query's row");
  p.common(finds);
  p.keeps_its_request();
  p.nears("table", &Lookup::table);
  p.nears("queries", &Lookup::queries);
  p.nears("valid", &Lookup::valid);
  p.nears("rows", &Lookup::rows);
  p.nears("out", &Lookup::out);
  p.nears("values", &Lookup::values);
  p.before("cuts the offset of the keys' text to 32 bits", p.at_far_offsets(), [](Call& c) {
    c.key_text.bytes = static_cast<uint8_t*>(with_short_offset(c.key_text.bytes));
  });
  p.before("cuts the offset of the queries' ends to 32 bits", p.at_far_offsets(), [](Call& c) {
    c.query_text.ends = static_cast<int64_t*>(with_short_offset(c.query_text.ends));
  });
  p.aligns("queries", &Lookup::queries, finds);
  p.aligns("rows", &Lookup::rows, finds);
  p.misses_by("count", &Lookup::count, -1, finds);
  p.misses_by("count", &Lookup::count, 1, p.by("Finds", "writes nothing but"));
  p.misses_by("bucket_count", &Lookup::bucket_count, -1, finds);
  p.before("ignores valid", finds, [](Call& c) { c.valid = nullptr; });
  p.before("takes the low bit of valid", finds,
           [](Call& c) { c.misread(c.valid, c.count, [](uint8_t byte) { return byte % 2; }); });
  p.before("cuts queries to 32 bits", finds, [](Call& c) {
    c.misread(c.queries, c.count, [](uint64_t word) { return static_cast<uint32_t>(word); });
  });
  p.before("finds erased keys", finds, misread_buckets<revive>);
  p.before("looks in one bucket", finds, misread_buckets<end_probes>);
  p.before("looks in four slots", finds, misread_buckets<hide_last_slot>);
  p.after("gives a miss 32 bits", finds, [](Call& c) {
    c.change(c.rows, c.count, [](int64_t row) { return static_cast<uint32_t>(row); });
  });

  const Verdict exist = p.by("GivesOnly", "finds exactly the rows below row_count");
  p.misses_by("row_count", &Lookup::row_count, -1, exist);
  p.misses_by("row_count", &Lookup::row_count, 1, exist);
  p.cuts("row_count", &Lookup::row_count, 16, exist);
  p.after("takes rows as signed 32 bits", exist, [](Call& c) {
    c.change(c.rows, c.count, [](int64_t row) { return static_cast<int32_t>(row); });
  });

  const Verdict gathers = p.by("Gathers", "gathers the rows");
  p.before("ignores out", gathers, [](Call& c) { c.out = nullptr; });
  p.before("gathers only if it has rows", gathers,
           [](Call& c) { c.out = c.rows != nullptr ? c.out : nullptr; });
  p.before("gives no rows if it gathers", p.by("Gathers", "gives each valid"),
           [](Call& c) { c.rows = c.out != nullptr ? nullptr : c.rows; });
  p.before("ignores row_stride", gathers, [](Call& c) { c.row_stride = c.row_bytes; });
  p.misses_by("row_bytes", &Lookup::row_bytes, -1, gathers);
  p.stops_at("row_bytes", &Lookup::row_bytes, 512, gathers);
  p.aligns("out", &Lookup::out, gathers);
  p.aligns("values", &Lookup::values, gathers);
  p.before("fills with zeros", gathers, [](Call& c) { std::ranges::fill(c.fill, 0); });
  p.before("uses 4 bytes of fill", gathers, repeat_fill_start<4>);
  p.before("uses 8 bytes of fill", gathers, repeat_fill_start<8>);

  const Verdict strings = p.by("KeepsStrings", "compares strings in full");
  p.before("ignores text", strings, [](Call& c) { c.key_text = {}; });
  p.before("ends a string at a zero", strings, end_strings<is_nul>);
  p.before("compares 256 bytes of a string", strings, end_strings<is_late>);
  p.before("loses the last byte of text", strings,
           [](Call& c) { c.key_text.byte_count -= c.key_text.ends != nullptr ? 1 : 0; });
  p.before("trusts the ends of strings", p.by("StaysWithin", "reads no string beyond"),
           [](Call& c) { c.key_text.byte_count += 64; });

  const Verdict far = p.by_large("LookupOfFarValues", "takes strides and offsets past 32 bits");
  p.cuts("row_stride", &Lookup::row_stride, 16, far);
  p.cuts("row_stride", &Lookup::row_stride, 32, far);
  p.cuts("bucket_count", &Lookup::bucket_count, 26,
         p.by_large("LookupInAFarTable", "takes a table of more than 4 GiB"));
  const Verdict many = p.by_large("LookupOfManyQueries", "takes any number of queries");
  p.stops_at("count", &Lookup::count, kBlocks, many);
  p.stops_at("count", &Lookup::count, kBlocks * 256, many);
  p.stops_at("row_bytes", &Lookup::row_bytes, kBlocks * 256,
             p.by_large("LookupOfWideRows", "takes rows of any width"));
}

}  // namespace pinion::faults
