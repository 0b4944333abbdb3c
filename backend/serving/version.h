// All tables at one version. It never changes once readers have it.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backend/runtime/internal_api.h"
#include "backend/serving/folder.h"
#include "backend/serving/shard.h"

namespace pinion::serving {

// Several modules may share a table.
struct Module {
  size_t table = 0;
  std::string mode{};  // "sum" or "mean" for a bag, and else empty
  bool include_last_offset = false;
  std::vector<Query> padding{};  // the one id, in the type of each shard that could hold it
};

struct Table {
  std::vector<Shard> shards;
  std::vector<std::string> id_dtypes;  // of each: what the model has, where the file has words
};

// A delta's file, in private memory, which no later write to the file can change.
struct LoadedDelta {
  std::shared_ptr<const void> memory;
  std::vector<Delta> tables;
};

// Members that read files throw std::invalid_argument, which names the file, or SystemError.
class Version {
 public:
  Version() = default;  // has no tables
  static Version of_saved_file(const std::filesystem::path& path, const PinionThreads& threads);
  // `first` is the file of rank 0.
  static Version of_base(const std::filesystem::path& folder, FileName first,
                         const PinionThreads& threads);

  // Reads and checks a file of a later version.
  [[nodiscard]] LoadedDelta read_delta(const std::filesystem::path& folder, const FileName& name,
                                       const PinionThreads& threads) const;
  // Throws if the file's header is whole, and shows that it is from another folder's publisher, or
  // with `is_own` that it follows another base.
  void check_origin(const std::filesystem::path& folder, const FileName& name, bool is_own) const;
  // The files are those of the next versions, in order, and each version's by rank.
  [[nodiscard]] Version after(std::span<const LoadedDelta> files,
                              const PinionThreads& threads) const;

  [[nodiscard]] int64_t number() const { return number_; }
  [[nodiscard]] int64_t ranks() const { return std::ssize(base_->mappings); }
  [[nodiscard]] const std::vector<std::string>& names() const { return base_->names; }
  // Throws std::out_of_range, which lists the names.
  [[nodiscard]] PINION_INTERNAL const Module& module(std::string_view name) const;
  [[nodiscard]] const Table& table_of(const Module& module) const { return tables_[module.table]; }

  // Whether no file of its base has been overwritten. check() throws if one has.
  [[nodiscard]] bool is_intact() const;
  void check() const;

 private:
  struct Base {
    std::vector<FileMapping> mappings;
    std::vector<std::string> names;
    std::map<std::string, Module, std::less<>> modules;
    int64_t chain = 0;  // a random number, which its deltas have too
  };

  void read_base(const safetensors::Contents& file, const FileName& name, Base& base);

  int64_t number_ = 0;
  int64_t stream_ = 0;
  std::shared_ptr<const Base> base_ = std::make_shared<Base>();
  std::vector<std::shared_ptr<const void>> deltas_;
  std::vector<Table> tables_;
};

}  // namespace pinion::serving
