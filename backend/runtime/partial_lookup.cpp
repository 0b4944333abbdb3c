#include "backend/runtime/partial_lookup.h"

#include <algorithm>
#include <utility>

#include "backend/hash/probe.h"
#include "backend/runtime/partial_download.h"

namespace pinion {
namespace {

// Each round reads this many times more buckets for a query, so a long chain takes few rounds.
constexpr uint64_t kWindowGrowth = 4;

// A gather moves rows of one size, so strings are read in pieces.
constexpr uint64_t kTextPieceBytes = 32;

uint64_t cost_of_mirroring(const PinionHashLookup& lookup) {
  const uint64_t table = lookup.bucket_count * hash::kLineBytes;
  return lookup.key_text.ends == nullptr
             ? table
             : table + (lookup.row_count * sizeof(int64_t)) + lookup.key_text.byte_count +
                   (2 * PartialDownload::kBlockingCopyCost);
}

// Its steps return false once the download's budget has run out.
class PartialSearch {
 public:
  PartialSearch(Device& device, const Stream& stream, const PinionHashLookup& lookup)
      : stream_(stream),
        lookup_(lookup),
        has_text_(lookup.key_text.ends != nullptr),
        buckets_{.address = hash::buckets_of(lookup.table),
                 .bytes = lookup.bucket_count * hash::kLineBytes,
                 .row_bytes = hash::kLineBytes},
        download_(device, stream, cost_of_mirroring(lookup)) {}

  std::optional<std::vector<int64_t>> run() {
    if (!looks_cheaper() || !match_words() || (has_text_ && !(match_sizes() && match_bytes()))) {
      return std::nullopt;
    }
    std::vector<int64_t> rows(lookup_.count, -1);
    for (const Match& match : matches_) {
      if (rows[match.query] < 0) {
        rows[match.query] = match.row;
      }
    }
    return rows;
  }

 private:
  struct Match {
    uint64_t query;
    int64_t row;
    uint64_t text_begin = 0;  // of the row's string in `key_text.bytes`
  };

  [[nodiscard]] bool is_valid(uint64_t query) const {
    return lookup_.valid == nullptr || lookup_.valid[query] != 0;
  }

  [[nodiscard]] hash::Text query_text(const Match& match) const {
    return hash::text_at(lookup_.query_text, match.query);
  }

  // Expects every query to hit, and one in eight to need a second window. A string adds its ends
  // and its bytes, which are counted in buckets.
  bool looks_cheaper() {
    uint64_t count = lookup_.count;
    if (lookup_.valid != nullptr) {
      count -= std::count(lookup_.valid, lookup_.valid + lookup_.count, 0);
    }
    uint64_t runs = count + (count / 8);
    uint64_t rows = count + (count / 8 * kWindowGrowth);
    if (has_text_) {
      runs += 2 * count;
      rows += (2 * count) + (2 * lookup_.query_text.byte_count / hash::kLineBytes);
    }
    return download_.affords(buckets_, runs, rows);
  }

  bool match_words() {
    hash::Header header{};
    stream_.copy_now(PINION_COPY_TO_HOST, &header, lookup_.table, sizeof(header));
    seed_ = header.seed;
    std::vector<uint64_t> open;
    for (uint64_t query = 0; query < lookup_.count; ++query) {
      if (is_valid(query)) {
        open.push_back(query);
      }
    }
    // This terminates: every probe ends within a window as long as the table.
    for (uint64_t width = 1; !open.empty(); width *= kWindowGrowth) {
      if (!probe_round(open, std::min(width, lookup_.bucket_count))) {
        return false;
      }
    }
    return true;
  }

  // Reads `width` buckets from each open query's home on, and leaves open those that need more.
  bool probe_round(std::vector<uint64_t>& open, uint64_t width) {
    if (!download_.affords(buckets_, open.size(), open.size() * width)) {
      return false;
    }
    std::vector<int64_t> indices;
    indices.reserve(open.size() * width);
    for (const uint64_t query : open) {
      uint64_t index =
          hash::home_bucket(hash::hash_key(lookup_.queries[query], seed_), lookup_.bucket_count);
      for (uint64_t step = 0; step < width; ++step) {
        indices.push_back(static_cast<int64_t>(index));
        index = hash::next_bucket(index, lookup_.bucket_count);
      }
    }
    std::vector<hash::Bucket> windows(indices.size());
    if (!download_.read(buckets_, indices, windows.data())) {
      return false;
    }
    std::vector<uint64_t> still_open;
    for (size_t i = 0; i < open.size(); ++i) {
      if (!probe_window(open[i], std::span(windows).subspan(i * width, width))) {
        still_open.push_back(open[i]);
      }
    }
    open = std::move(still_open);
    return true;
  }

  // Records the query's matches and returns true, unless its probe continues past the window. Any
  // slot with a string's hash may be the true match, so a string's probe runs to the chain's end.
  bool probe_window(uint64_t query, std::span<const hash::Bucket> window) {
    const hash::Bucket empty{};  // ends the probe
    const size_t earlier = matches_.size();
    size_t steps = 0;
    hash::probe(
        [&](uint64_t /*index*/) -> const hash::Bucket& {
          return ++steps <= window.size() ? window[steps - 1] : empty;
        },
        lookup_.bucket_count, seed_, lookup_.queries[query],
        [&](const hash::Bucket& bucket, uint32_t slot) {
          if (bucket.rows[slot] >= lookup_.row_count) {
            return false;
          }
          matches_.push_back({.query = query, .row = bucket.rows[slot]});
          return !has_text_;
        });
    if (steps > window.size()) {
      matches_.resize(earlier);
    }
    return steps <= window.size();
  }

  // Keeps the matches whose string is as long as the query's, and notes where it begins.
  bool match_sizes() {
    std::vector<int64_t> indices;
    for (const Match& match : matches_) {
      indices.insert(indices.end(), {match.row - 1, match.row});
    }
    std::vector<int64_t> ends(indices.size());
    if (!download_.read({.address = lookup_.key_text.ends,
                         .bytes = lookup_.row_count * sizeof(int64_t),
                         .row_bytes = sizeof(int64_t)},
                        indices, ends.data())) {
      return false;
    }
    std::vector<Match> kept;
    for (size_t i = 0; i < matches_.size(); ++i) {
      Match match = matches_[i];
      // A PinionHashText of just this row's string and the previous row's, if there is one.
      const uint64_t position = match.row == 0 ? 0 : 1;
      PinionHashText pair = lookup_.key_text;
      pair.ends = &ends[(2 * i) + 1 - position];
      if (const hash::Text key = hash::text_at(pair, position);
          key.size == query_text(match).size) {
        match.text_begin = key.bytes - pair.bytes;
        kept.push_back(match);
      }
    }
    matches_ = std::move(kept);
    return true;
  }

  [[nodiscard]] uint64_t piece_count(const Match& match) const {
    const uint64_t size = query_text(match).size;
    return size == 0 ? 0
                     : 1 + (((match.text_begin % kTextPieceBytes) + size - 1) / kTextPieceBytes);
  }

  // Keeps the matches whose string is the query's.
  bool match_bytes() {
    const PartialDownload::Array text{.address = lookup_.key_text.bytes,
                                      .bytes = lookup_.key_text.byte_count,
                                      .row_bytes = kTextPieceBytes};
    uint64_t total = 0;
    for (const Match& match : matches_) {
      total += piece_count(match);
    }
    if (!download_.affords(text, std::min<uint64_t>(matches_.size(), total), total)) {
      return false;
    }
    std::vector<int64_t> indices;
    indices.reserve(total);
    for (const Match& match : matches_) {
      for (uint64_t piece = 0, count = piece_count(match); piece < count; ++piece) {
        indices.push_back(static_cast<int64_t>((match.text_begin / kTextPieceBytes) + piece));
      }
    }
    std::vector<uint8_t> pieces(total * kTextPieceBytes);
    if (!download_.read(text, indices, pieces.data())) {
      return false;
    }
    std::vector<Match> kept;
    const uint8_t* next = pieces.data();
    for (const Match& match : matches_) {
      const hash::Text query = query_text(match);
      if (query.size == 0 ||
          query == hash::Text{next + (match.text_begin % kTextPieceBytes), query.size}) {
        kept.push_back(match);
      }
      next += piece_count(match) * kTextPieceBytes;
    }
    matches_ = std::move(kept);
    return true;
  }

  const Stream& stream_;
  const PinionHashLookup& lookup_;
  const bool has_text_;
  const PartialDownload::Array buckets_;
  PartialDownload download_;
  uint64_t seed_ = 0;
  std::vector<Match> matches_;  // each query's matches are in probe order
};

}  // namespace

std::optional<std::vector<int64_t>> find_by_partial_download(Device& device, const Stream& stream,
                                                             const PinionHashLookup& lookup) {
  return PartialSearch(device, stream, lookup).run();
}

}  // namespace pinion
