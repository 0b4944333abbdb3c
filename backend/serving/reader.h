// Follows a publisher's folder. Any member may be called from any thread, and beside a fork.
#pragma once

#include <atomic>
#include <filesystem>
#include <memory>

#include "backend/runtime/internal_api.h"
#include "backend/serving/version.h"

namespace pinion::serving {

class Reader {
 public:
  // `path` is a folder, or a file from save_file(). Throws as refresh() does.
  PINION_INTERNAL Reader(const std::filesystem::path& path, const PinionThreads& threads);

  struct Progress {
    int64_t version;
    int64_t newest;  // of which the folder has any file
  };

  // Moves to the newest complete version. If a damaged or foreign file keeps it from moving at all,
  // it throws std::invalid_argument.
  PINION_INTERNAL Progress refresh();
  [[nodiscard]] int64_t newest() const { return newest_; }

  [[nodiscard]] PINION_INTERNAL std::shared_ptr<const Version> snapshot() const;

 private:
  const std::filesystem::path path_;
  const PinionThreads threads_;
  const bool is_folder_;
  std::atomic<int64_t> newest_ = 1;
  std::shared_ptr<const Version> version_ = std::make_shared<Version>();  // brief_lock() guards it
};

}  // namespace pinion::serving
