#pragma once

#include <c10/util/Exception.h>

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

namespace pinion {

// The system has refused an operation on a file.
class FileError : public c10::Error {
 public:
  FileError(const char* action, const std::filesystem::path& path, int error);

  int number;  // errno
};

// A file that takes the place of `path` only once all of it is on the disk.
class NewFile {
 public:
  explicit NewFile(const std::filesystem::path& path);
  // Removes what was written, unless commit() succeeded.
  ~NewFile();
  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;

  // A failure is kept for commit() to throw.
  void write(const void* data, size_t bytes) noexcept;
  [[nodiscard]] bool failed() const { return write_error_ != 0; }
  // Overwrites the start of the file with `bytes`.
  void rewrite_start(std::string_view bytes) noexcept;
  void commit();

 private:
  void check(bool succeeded) const;

  std::filesystem::path path_;
  std::filesystem::path draft_;
  bool named_ = false;  // whether `draft_` exists
  int descriptor_ = -1;
  int write_error_ = 0;
};

}  // namespace pinion
