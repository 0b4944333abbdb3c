// Faults in the hash extension's build, append, erase and rehash.
#include "backend/hash/layout.h"
#include "tests/conformance/faults/planter.h"

namespace pinion::faults {
namespace {

using hash::Bucket;
using hash::Header;

struct BuildRequest : PinionHashBuild {
  int64_t* duplicate;
};

using Builder = Planter<BuildRequest>;
using Updater = Planter<PinionHashUpdate>;
using Rehasher = Planter<PinionHashRehash>;

template <class Call>
void change_header(const Call& c, void (*edit)(Header&)) {
  c.change(static_cast<Header*>(c.table), 1, [&](Header header) { return edit(header), header; });
}

template <class Call>
void change_buckets(const Call& c, void (*edit)(Bucket&)) {
  c.change(hash::buckets_of(c.table), c.bucket_count,
           [&](Bucket bucket) { return edit(bucket), bucket; });
}

template <class Call>
void cut_keys(Call& c) {
  c.misread(c.keys, c.count, [](uint64_t key) { return static_cast<uint32_t>(key); });
}

// What every function that writes a table can get wrong.
template <class Request>
void add_table_faults(const Planter<Request>& p, const Verdict& basic, const std::string& test) {
  using Call = Planter<Request>::Call;
  const Verdict header = p.by(test, "leaves the seed, and the counts");
  p.common(basic);
  p.template nears<void>("table", &Request::table);
  p.misses_by("bucket_count", &Request::bucket_count, -1, basic);
  p.after("miscounts the rows", header,
          [](Call& c) { change_header(c, [](Header& h) { ++h.rows; }); });
  p.after("miscounts the keys", header,
          [](Call& c) { change_header(c, [](Header& h) { --h.size; }); });
  p.after("uses a reserved word", p.by(test, "follows the shared layout"),
          [](Call& c) { change_header(c, [](Header& h) { h.reserved[0] = 1; }); });
  p.after("leaves no overflow bits", basic,
          [](Call& c) { change_buckets(c, [](Bucket& b) { b.state &= ~hash::kOverflowBits; }); });
  p.after("writes past the last bucket", p.by(test, "writes nothing but"),
          [](Call& c) { c.upload(hash::buckets_of(c.table) + c.bucket_count, "bucket", 6); });
}

void add_build_faults(Faults& faults) {
  using Call = Builder::Call;
  const Builder p(
      faults, "hash build", "Hash", "Build",
      [](int32_t device, PinionStream* stream, const BuildRequest* r) {
        return sound().hash.build(device, stream, r, r->duplicate);
      },
      [](Tables& t) {
        t.hash.build = [](int32_t device, PinionStream* stream, const PinionHashBuild* build,
                          int64_t* duplicate) {
          static int64_t found;  // outlives a call that is put off
          const BuildRequest request{*build, &(found = -1)};
          const PinionStatus status = Builder::entry(device, stream, &request);
          return *duplicate = found, status;
        };
      });
  const Verdict basic = p.by("Writes", "gives key i row i");
  add_table_faults(p, basic, "Writes");
  p.nears<const uint64_t>("keys", &BuildRequest::keys);
  p.aligns<const uint64_t>("keys", &BuildRequest::keys, basic);
  p.misses_by("count", &BuildRequest::count, -1, basic);
  p.before("cuts keys to 32 bits", basic, cut_keys);
  p.before("takes key 0 for an empty slot", basic, [](Call& c) {
    c.misread(c.keys, c.count, [](uint64_t key) { return key == 0 ? 12345 : key; });
  });
  p.cuts("seed", &BuildRequest::seed, 0, p.by("Writes", "leaves the seed"));
  p.cuts("seed", &BuildRequest::seed, 32, p.by("Writes", "leaves the seed"));
  p.instead("does nothing without keys", p.by("Writes", "leaves the seed"),
            [](Call& c) { return c.count == 0 ? PinionStatus{PINION_OK} : c.run(); });
  p.after("reports 0 for no duplicate", p.by("Writes", "reports -1"),
          [](Call& c) { *c.duplicate = std::max<int64_t>(*c.duplicate, 0); });
  const Verdict first = p.by("Reports", "reports the position");
  p.after("hides duplicates", first, [](Call& c) { *c.duplicate = -1; });
  p.after("counts positions from 1", first,
          [](Call& c) { *c.duplicate += *c.duplicate >= 0 ? 1 : 0; });
  p.after("gives a duplicate its later row", p.by("Reports", "gives a duplicate key its first row"),
          [](Call& c) {
            const auto later = static_cast<uint32_t>(*c.duplicate);
            const uint64_t key = *c.duplicate >= 0 ? c.read(c.keys + later, 1)[0] : 0;
            c.change(hash::buckets_of(c.table), *c.duplicate >= 0 ? c.bucket_count : 0,
                     [&](Bucket bucket) {
                       for (uint32_t slot = 0; slot < hash::kSlots; ++slot) {
                         bucket.rows[slot] = bucket.keys[slot] == key ? later : bucket.rows[slot];
                       }
                       return bucket;
                     });
          });
  const Verdict many = p.by_large("BuildOfManyKeys", "takes any number of keys");
  p.stops_at("count", &BuildRequest::count, kBlocks, many);
  p.after("cuts the duplicate to 16 bits", many,
          [](Call& c) { *c.duplicate = static_cast<int16_t>(*c.duplicate); });
}

void add_update_faults(const Updater& p, const Verdict& basic, const std::string& test) {
  add_table_faults(p, basic, test);
  p.keeps_its_request();
  p.nears("keys", &PinionHashUpdate::keys);
  p.aligns("keys", &PinionHashUpdate::keys, basic);
  p.misses_by("count", &PinionHashUpdate::count, -1, basic);
  p.before("cuts keys to 32 bits", basic, cut_keys);
  p.stops_at("count", &PinionHashUpdate::count, kBlocks,
             p.by_large("AppendAndEraseOfManyKeys", "takes any number of keys"));
  p.cuts("bucket_count", &PinionHashUpdate::bucket_count, 26,
         p.by_large("AppendAndEraseInAFarTable", "takes a table of more than 4 GiB"));
}

void add_append_faults(Faults& faults) {
  using Call = Updater::Call;
  const Updater p(faults, "hash append", "Hash", "Append", sound().hash.append,
                  [](Tables& t) { t.hash.append = Updater::entry; });
  const Verdict basic = p.by("Adds", "gives the keys the last rows");
  const Verdict given = p.by("Takes", "adds every word");
  add_update_faults(p, basic, "Adds");
  p.misses_by("row_end", &PinionHashUpdate::row_end, 1, basic);
  p.before("ignores rows", given, [](Call& c) { c.rows = nullptr; });
  p.before("needs new rows", p.by("Reuses", "gives distinct words rows"), [](Call& c) {
    c.rows = c.rows != nullptr && c.read(c.rows, 1)[0] + c.count <= c.row_end ? nullptr : c.rows;
  });
  p.before("ignores row_end when it has rows", p.by("Takes", "leaves the seed"), [](Call& c) {
    c.row_end = c.rows != nullptr ? std::ranges::max(c.read(c.rows, c.count)) + 1 : c.row_end;
  });
  p.before("leaves erased slots unused", p.by("Takes", "gives a word its erased slot back"),
           [](Call& c) {
             change_buckets(c, [](Bucket& b) {
               for (uint32_t slot = 0; slot < hash::kSlots; ++slot) {
                 b.keys[slot] = ((b.state >> slot) & 1U) != 0 ? b.keys[slot] : 0;
               }
             });
           });
  p.after("cuts rows to 16 bits",
          p.by_large("AppendAndEraseOfManyKeys", "takes any number of keys"), [](Call& c) {
            change_buckets(c, [](Bucket& b) {
              std::ranges::transform(b.rows, b.rows, [](uint32_t row) { return row % 65536; });
            });
          });
}

void add_erase_faults(Faults& faults) {
  using Call = Updater::Call;
  const Updater p(faults, "hash erase", "Hash", "Erase", sound().hash.erase,
                  [](Tables& t) { t.hash.erase = Updater::entry; });
  const Verdict basic = p.by("TakesOut", "takes out a word with its own row only");
  add_update_faults(p, basic, "TakesOut");
  p.nears("rows", &PinionHashUpdate::rows);
  p.aligns("rows", &PinionHashUpdate::rows, basic);
  p.before("takes the low half of a negative row", basic, [](Call& c) {
    c.misread(c.rows, c.count, [](int64_t row) { return static_cast<uint32_t>(row); });
  });
  p.before("skips row 0", basic, [](Call& c) {
    c.misread(c.rows, c.count, [](int64_t row) { return row == 0 ? -1 : row; });
  });
  p.after("takes out the next row too", basic, [](Call& c) {
    const auto size = c.read(static_cast<Header*>(c.table), 1)[0].rows;
    for (uint64_t i = 0; i < c.count; ++i) {
      Call one = c;
      one.keys += i;
      one.rows += i;
      one.count = 1;
      one.misread(one.rows, 1, [&](int64_t row) {
        return row >= 0 ? (row + 1) % static_cast<int64_t>(size) : row;
      });
      one.run();
    }
  });
  p.after("frees the slots", p.by("TakesOut", "follows the shared layout"), [](Call& c) {
    change_buckets(c, [](Bucket& b) {
      b.state &= hash::kOverflowBits | hash::kAllSlots | (b.state << hash::kTakenShift);
    });
  });
  p.before("takes each word once", p.by("TellsApart", "looks at every slot"), [](Call& c) {
    const std::vector<uint64_t> keys = c.read(c.keys, c.count);
    size_t i = 0;
    c.misread(c.rows, c.count, [&](int64_t row) {
      const auto own = keys.begin() + i++;
      return std::find(keys.begin(), own, *own) == own ? row : -1;
    });
  });
  p.before("cuts rows to 16 bits",
           p.by_large("AppendAndEraseOfManyKeys", "takes any number of keys"),
           [](Call& c) { c.misread(c.rows, c.count, [](int64_t row) { return row % 65536; }); });
}

void add_rehash_faults(Faults& faults) {
  using Call = Rehasher::Call;
  const Rehasher p(faults, "hash rehash", "Hash", "Rehash", sound().hash.rehash,
                   [](Tables& t) { t.hash.rehash = Rehasher::entry; });
  const Verdict basic = p.by("Keeps", "keeps each live key");
  add_table_faults(p, basic, "Keeps");
  p.keeps_its_request();
  p.nears("from", &PinionHashRehash::from);
  p.misses_by("from_bucket_count", &PinionHashRehash::from_bucket_count, -1, basic);
  p.before("revives erased keys", basic, [](Call& c) {
    const auto* lines = static_cast<const Bucket*>(c.from);
    bool is_header = true;
    c.misread(lines, 1 + c.from_bucket_count, [&](Bucket bucket) {
      return bucket.state |= std::exchange(is_header, false) ? 0 : hash::taken_slots(bucket.state),
             bucket;
    });
    c.from = lines;
  });
  p.after("counts only live rows", p.by("Keeps", "leaves the seed"),
          [](Call& c) { change_header(c, [](Header& h) { h.rows = h.size; }); });
  const Verdict many = p.by_large("RehashOfManyKeys", "takes any number of buckets");
  p.stops_at("from_bucket_count", &PinionHashRehash::from_bucket_count, kBlocks, many);
}

}  // namespace

void add_hash_faults(Faults& faults) {
  add_build_faults(faults);
  add_append_faults(faults);
  add_erase_faults(faults);
  add_rehash_faults(faults);
}

}  // namespace pinion::faults
