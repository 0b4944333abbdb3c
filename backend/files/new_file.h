#pragma once

#include <cstddef>
#include <filesystem>
#include <string_view>

#include "backend/runtime/internal_api.h"

namespace pinion {

// A file that a killed process may leave behind has a name that starts so.
inline constexpr std::string_view kDraftPrefix = ".pinion-";

// A file that takes the place of `path` only once all of it is on the disk. Members throw
// SystemError.
class NewFile {
 public:
  PINION_INTERNAL explicit NewFile(const std::filesystem::path& path);
  // Removes what was written, unless commit() succeeded.
  PINION_INTERNAL ~NewFile();
  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;

  // A failure is kept for commit() to throw.
  PINION_INTERNAL void write(const void* data, size_t bytes) noexcept;
  [[nodiscard]] bool failed() const { return write_error_ != 0; }
  // Overwrites the start of the file with `bytes`.
  PINION_INTERNAL void rewrite_start(std::string_view bytes) noexcept;
  PINION_INTERNAL void commit();

 private:
  void check(bool succeeded) const;

  std::filesystem::path path_;
  std::filesystem::path draft_;
  bool named_ = false;  // whether `draft_` exists
  int descriptor_ = -1;
  int write_error_ = 0;
};

}  // namespace pinion
