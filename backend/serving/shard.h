// One rank's part of a table at one version: a base in its mapped file, and what deltas have
// changed.
#pragma once

#include <pinion/hash_extension.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "allocator/pages.h"
#include "backend/files/contents.h"
#include "backend/hash/layout.h"
#include "backend/keys/words.h"

namespace pinion::serving {

// A row's stored bytes, or null.
using Row = const std::byte*;

// Ids of one kind: words, or else strings.
struct Query {
  uint64_t count = 0;
  hash::WordType type{};
  const uint64_t* words = nullptr;
  PinionHashText texts{};
  const uint8_t* valid = nullptr;  // if there is a mask, an id whose byte is 0 is unknown
};

// Copies of some ids of queries.
class Selection {
 public:
  void add(const Query& from, uint64_t position);
  [[nodiscard]] Query query() const;

 private:
  uint64_t count_ = 0;
  hash::WordType type_;
  std::vector<uint64_t> words_;
  std::vector<int64_t> ends_;
  std::vector<uint8_t> bytes_;
};

// One delta's part of a shard. No id is both changed and removed.
struct Delta {
  Query changed;
  Row rows = nullptr;
  Query removed;
};

// A copy shares all memory, and a change replaces only that of the copy.
class Shard {
 public:
  explicit Shard(safetensors::StoredTable base);

  [[nodiscard]] const safetensors::StoredTable& base() const { return base_; }
  [[nodiscard]] uint64_t size() const { return size_; }
  [[nodiscard]] uint64_t row_bytes() const { return row_bytes_; }
  // Whether it has never had an id, and has the type that stands in until then.
  [[nodiscard]] PINION_INTERNAL bool is_open() const;

  // Both throw std::invalid_argument unless the file has such tensors.
  [[nodiscard]] Query keys_in(const safetensors::Contents& file, const std::string& items,
                              const std::string& text) const;
  [[nodiscard]] Delta delta_in(const safetensors::Contents& file, const std::string& prefix) const;

  // The deltas' files must outlive this shard. If it throws, the shard is unchanged.
  void apply(std::span<const Delta> deltas, const PinionThreads& threads);

  // Writes each id's row, and its number or -1. The ids have this shard's category.
  void find(const Query& query, Row* rows, int64_t* numbers, const PinionThreads& threads) const;

 private:
  struct alignas(hash::kLineBytes) Line {
    hash::Bucket bucket;
  };

  // Each id that has been there since the base has a number: its row in the base, or a later one.
  struct Overlay {
    HugeVector<Row> rows;    // by number; null where the base's row stands
    HugeVector<Line> added;  // a hash table of the ids that the base lacks
    Selection added_text;
    uint64_t added_count = 0;
    uint64_t added_capacity = 0;
  };

  // Holds what a query needs to have this shard's words.
  struct Words {
    Query query;
    std::vector<uint64_t> words;
    std::vector<uint8_t> valid;
  };

  [[nodiscard]] Words words_of(const Query& query, const PinionThreads& threads) const;
  void number(const Query& query, const Overlay* overlay, int64_t* numbers,
              const PinionThreads& threads) const;
  void add(const Query& query, Overlay& overlay, const PinionThreads& threads) const;

  safetensors::StoredTable base_;
  hash::Header header_;
  hash::WordType type_;
  uint64_t row_bytes_ = 0;
  uint64_t size_;
  std::shared_ptr<const Overlay> overlay_;  // null until a delta changes something
};

}  // namespace pinion::serving
