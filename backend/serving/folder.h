// A publisher's folder. docs/architecture.md describes its files.
#pragma once

#include <cstdint>
#include <filesystem>
#include <mutex>
#include <string>
#include <vector>

#include "backend/runtime/internal_api.h"

namespace pinion::serving {

inline constexpr int64_t kMaxModules = 4096;
inline constexpr int64_t kMaxRanks = 65536;

// One rank's part of one version.
struct FileName {
  int64_t version;
  bool is_base;
  int64_t rank;
  int64_t ranks;

  [[nodiscard]] PINION_INTERNAL std::string text() const;
  auto operator<=>(const FileName&) const = default;
};

// In order. Files with other names are left out.
std::vector<FileName> list_files(const std::filesystem::path& folder);

// Deletes the files of versions before this one, as far as the system allows.
PINION_INTERNAL void remove_before(const std::filesystem::path& folder, int64_t version);

// Where a publisher goes on in a folder.
struct Lineage {
  int64_t last_version = 0;  // of which there is any file
  int64_t stream = 0;        // the random number in all of the folder's files; 0 if there is none
};
PINION_INTERNAL Lineage lineage_of(const std::filesystem::path& folder);

// For reading. Throws SystemError.
class OpenFile {
 public:
  explicit OpenFile(const std::filesystem::path& path);
  ~OpenFile();
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;

  const int descriptor;
};

// A lock that is held only briefly, and never across a fork.
std::unique_lock<std::mutex> brief_lock();

// The right to publish to a folder. It ends with the process, and a forked child does not share it.
class FolderLock {
 public:
  // Throws std::runtime_error if another has it. Deletes the drafts of killed publishers.
  PINION_INTERNAL FolderLock(const std::filesystem::path& folder, int64_t token);
  PINION_INTERNAL ~FolderLock();
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

  // The token of the last lock on this folder, or 0.
  PINION_INTERNAL static int64_t token_in(const std::filesystem::path& folder);

 private:
  FolderLock() = default;

  int descriptor_ = -1;  // brief_lock() guards it
};

}  // namespace pinion::serving
