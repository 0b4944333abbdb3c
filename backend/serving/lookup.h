// One call of a served table: it finds the ids' rows, and then copies or pools them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backend/runtime/internal_api.h"
#include "backend/serving/version.h"

namespace pinion::serving {

struct Description {
  uint64_t size = 0;  // the number of ids
  // The first shard that has a type of key. If none has, the table takes any ids, and has none.
  const Shard* typed = nullptr;
  const safetensors::StoredRows* rows = nullptr;  // null if it stores none
  uint64_t width = 1;
  uint64_t row_bytes = 0;  // of a result
};

PINION_INTERNAL Description describe(const Table& table);

struct Bags {
  std::span<const int64_t> offsets;  // with the end
  const void* weights;               // as in PinionEmbeddingPool
  bool mean;
};

// Members throw std::invalid_argument for bad input, and as Version::check() does.
class Lookup {
 public:
  PINION_INTERNAL Lookup(const Version& version, const Module& module, uint64_t count,
                         const PinionThreads& threads);

  // Takes the rows of those of the ids that have one. It may be called for several types of them.
  PINION_INTERNAL void find(std::string_view kind, const Query& query);

  // Each of these ends the call.
  PINION_INTERNAL void write_numbers(int64_t* out) const;
  PINION_INTERNAL void write_rows(std::span<std::byte> out) const;
  PINION_INTERNAL void write_bags(const Bags& bags, std::span<std::byte> out) const;

 private:
  void find_in_shards(const Query& query, Row* rows, int64_t* numbers) const;
  void check_result(uint64_t rows, std::span<std::byte> out) const;
  void copy(std::span<const Row> rows, std::byte* out) const;
  void expand(std::span<const Row> rows, std::byte* out) const;
  void pool(std::span<const Row> rows, const Bags& bags, std::byte* out) const;

  const Version& version_;
  const Module& module_;
  const Table& table_;
  const Description about_;
  const PinionThreads threads_;
  const uint64_t count_;
  bool has_searched_ = false;
  std::vector<Row> rows_;
  std::vector<int64_t> numbers_;
};

}  // namespace pinion::serving
