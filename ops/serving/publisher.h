// Writes versions of a model's tables into a folder, for backend/serving/reader.h.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "backend/runtime/internal_api.h"
#include "backend/serving/folder.h"
#include "ops/embedding/table.h"
#include "ops/files/safetensors.h"

namespace pinion::serving {

// An embedding module.
struct PublishedModule {
  std::string name;
  std::shared_ptr<embedding::Table> table;
  bool is_shard;
  std::optional<hash::Column> padding;
  std::string mode;  // empty unless it is a bag
  bool include_last_offset;
};

// The processes that publish together.
struct Ranks {
  using Status = std::pair<std::string, int64_t>;  // an error or nothing, and a number

  int64_t rank;
  int64_t count;
  std::function<std::vector<Status>(const Status& own)> gather;  // unused if there is one rank
};

// One thread at a time may use it. Every rank makes the same calls, and if one throws, all do.
class Publisher {
 public:
  // Makes the folder. `bits` is 8, 4, or 0 for rows as they are.
  PINION_INTERNAL Publisher(const std::filesystem::path& folder, int64_t bits, Ranks ranks);

  // Returns the new version's number. No table changes meanwhile. If this throws, readers keep the
  // last version, and the next call publishes what this one would have. `modules` may throw too.
  PINION_INTERNAL int64_t publish(const std::function<std::vector<PublishedModule>()>& modules,
                                  bool whole);

 private:
  class Draft;

  // Runs the action on every rank, and returns its results.
  std::vector<int64_t> together(const std::function<int64_t()>& action) const;

  const std::filesystem::path folder_;
  const int64_t bits_;
  const Ranks ranks_;
  std::optional<FolderLock> lock_;  // rank 0 has it
  int64_t token_ = 0;               // of that lock
  int64_t stream_ = 0;
  int64_t last_version_ = 0;

  // The last base, and its deltas.
  struct Chain {
    int64_t number = 0;  // random; 0 if the next version must be a base
    int64_t base_version = 0;
    safetensors::Metadata description{};
    int64_t base_bytes = 0;
    int64_t delta_bytes = 0;
  } chain_;
  // By the table's handle, which no other table ever has.
  std::map<int64_t, std::shared_ptr<embedding::Changes>> changes_;
};

}  // namespace pinion::serving
