#include "backend/files/new_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <string>

#include "backend/files/errors.h"

namespace pinion {
namespace {

std::filesystem::path folder_of(const std::filesystem::path& path) {
  return path.parent_path() / ".";
}

}  // namespace

NewFile::NewFile(const std::filesystem::path& path) : path_(path) {
  struct stat old{};
  const bool exists = stat(path.c_str(), &old) == 0;
  require(path.has_filename() && (!exists || S_ISREG(old.st_mode)), "cannot save to ", path,
          ": that is not the path of a file");
  if (exists) {
    check(access(path.c_str(), W_OK) == 0);
    path_ = std::filesystem::canonical(path);  // replace a symlink's target, not the link
  }
  draft_ = path_.parent_path() / joined(kDraftPrefix, std::random_device()(), ".tmp");
  const mode_t mode = exists ? old.st_mode & 0777U : 0666U;
  // A file without a name leaves nothing behind if the process is killed. Naming it needs /proc.
  if (access("/proc/self/fd", X_OK) == 0) {
    descriptor_ = open(folder_of(path_).c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, mode);
  }
  if (descriptor_ < 0) {
    descriptor_ = open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    check(descriptor_ >= 0);
    named_ = true;
  }
  if (exists) {
    fchmod(descriptor_, mode);  // keep the old permissions, which the umask may have reduced
  }
}

NewFile::~NewFile() {
  close(descriptor_);
  if (named_) {
    unlink(draft_.c_str());
  }
}

void NewFile::write(const void* data, size_t bytes) noexcept {
  for (size_t done = 0; done < bytes && write_error_ == 0;) {
    const ssize_t written =
        ::write(descriptor_, static_cast<const std::byte*>(data) + done, bytes - done);
    if (written >= 0) {
      done += written;
    } else if (errno != EINTR) {
      write_error_ = errno;
    }
  }
}

void NewFile::rewrite_start(std::string_view bytes) noexcept {
  if (lseek(descriptor_, 0, SEEK_SET) != 0 && write_error_ == 0) {
    write_error_ = errno;
  }
  write(bytes.data(), bytes.size());
}

void NewFile::commit() {
  errno = write_error_;
  check(write_error_ == 0 && fsync(descriptor_) == 0);
  if (!named_) {
    const std::string unnamed = "/proc/self/fd/" + std::to_string(descriptor_);
    check(linkat(AT_FDCWD, unnamed.c_str(), AT_FDCWD, draft_.c_str(), AT_SYMLINK_FOLLOW) == 0);
    named_ = true;
  }
  check(rename(draft_.c_str(), path_.c_str()) == 0);
  named_ = false;
  // Makes the rename survive a power cut. If this fails, a whole file (old or new) still survives.
  if (const int folder = open(folder_of(path_).c_str(), O_RDONLY | O_CLOEXEC); folder >= 0) {
    fsync(folder);
    close(folder);
  }
}

void NewFile::check(bool succeeded) const {
  if (!succeeded) {
    throw SystemError("save to", path_, errno);
  }
}

}  // namespace pinion
