// What one rank asks of the shards in one call: of an embedding, a collection or a table.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "backend/runtime/internal_api.h"
#include "ops/embedding/lookups.h"

namespace pinion::shards {

enum class Asks : uint8_t {
  kRows,
  kPresence,  // only whether each id has a row
  kEach,      // nothing: each key is sent, even one that repeats
};

// One feature. All of its tensors are vectors on the CPU, but for weights that learn.
struct Input {
  hash::Query ids;
  std::string kind;
  hash::Origin origin = hash::Origin::kTyped;
  embedding::Bags bags{};
  Asks asks = Asks::kRows;

  // These are the same on all ranks.
  size_t table = 0;  // in order of first use
  int64_t width = 0;
  bool counts_occurrences = false;
  bool reports_found = false;  // whether a reply says how many ids it found for each of its rows

  [[nodiscard]] int64_t results() const { return bags.count(ids.keys.count()); }
};

struct Inputs {
  // Checks the features as a local lookup would.
  PINION_INTERNAL static Inputs of_features(std::vector<embedding::Feature> features,
                                            bool is_collection, Asks asks);
  // For a table whose rows the caller reads itself. They have `width` elements like those of
  // `like`.
  PINION_INTERNAL static Inputs of_keys(const hash::Query& keys, const std::string& kind, Asks asks,
                                        int64_t width, const at::Tensor& like);

  // With ids and bags that their owner can no longer change.
  [[nodiscard]] PINION_INTERNAL Inputs snapshot() const;
  // The per-sample weights that need a gradient, with their graph.
  [[nodiscard]] PINION_INTERNAL std::vector<at::Tensor> learned_weights() const;

  std::vector<Input> each;
  at::TensorOptions options;                 // of the rows that travel, and of the result
  std::vector<embedding::Feature> tables{};  // each one's first feature, without its ids and bags
  std::vector<int64_t> shape{};              // of the first feature's ids

  // Checksums, which must be equal on all ranks: of what the layout of the messages depends on, of
  // whether the tables train, and of how they draw new rows.
  int64_t layout = 0;
  int64_t modes = 0;
  int64_t initializers = 0;
};

}  // namespace pinion::shards
