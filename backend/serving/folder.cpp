#include "backend/serving/folder.h"

#include <fcntl.h>
#include <pinion/threads.hpp>
#include <pthread.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <fstream>
#include <iomanip>
#include <ranges>
#include <set>
#include <utility>

#include "backend/files/contents.h"
#include "backend/files/errors.h"
#include "backend/files/new_file.h"

namespace pinion::serving {
namespace {

constexpr const char* kLockName = ".lock";

std::vector<std::string> names_in(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator each(folder, error), end; !error && each != end;
       each.increment(error)) {
    names.push_back(each->path().filename());
  }
  return !error ? names : throw SystemError("list", folder, error.value());
}

// The next run of digits, or -1.
int64_t next_number(std::string_view& text) {
  text.remove_prefix(std::min(text.find_first_of("0123456789"), text.size()));
  int64_t number = -1;
  text.remove_prefix(std::from_chars(text.begin(), text.end(), number).ptr - text.begin());
  return number;
}

struct BriefState {
  std::mutex mutex;
  std::set<int*> folder_locks;
};

BriefState& brief_state() {
  static auto* const state = [] {
    pthread_atfork([] { brief_state().mutex.lock(); }, [] { brief_state().mutex.unlock(); },
                   [] {
                     for (int* descriptor : brief_state().folder_locks) {
                       close(std::exchange(*descriptor, -1));
                     }
                     brief_state().mutex.unlock();
                   });
    return new BriefState;
  }();
  return *state;
}

}  // namespace

std::string FileName::text() const {
  return joined(std::setfill('0'), std::setw(10), version, is_base ? ".base." : ".delta.", rank,
                "-of-", ranks, ".safetensors");
}

std::vector<FileName> list_files(const std::filesystem::path& folder) {
  std::vector<FileName> files;
  for (const std::string& name : names_in(folder)) {
    std::string_view rest = name;
    const FileName file{next_number(rest), rest.starts_with(".base."), next_number(rest),
                        next_number(rest)};
    if (file.version > 0 && file.version < INT64_MAX / 2 && file.rank < file.ranks &&
        file.ranks <= kMaxRanks && file.text() == name) {
      files.push_back(file);
    }
  }
  std::ranges::sort(files);
  return files;
}

void remove_before(const std::filesystem::path& folder, int64_t version) {
  try {
    for (const FileName& file : list_files(folder)) {
      file.version < version ? void(unlink((folder / file.text()).c_str())) : void();
    }
  } catch (const SystemError&) {  // NOLINT(bugprone-empty-catch): the next call tries again.
  }
}

Lineage lineage_of(const std::filesystem::path& folder) {
  const std::vector<FileName> files = list_files(folder);
  Lineage lineage{.last_version = files.empty() ? 0 : files.back().version};
  for (const FileName& file : files) {  // from the oldest, which readers have most likely taken
    try {
      const FileMapping mapping(OpenFile(folder / file.text()).descriptor, file.text());
      lineage.stream = safetensors::Contents(mapping, false, kCallingThread).count("stream");
      break;
    } catch (const std::invalid_argument&) {  // NOLINT(bugprone-empty-catch): it is damaged.
    }
  }
  return lineage;
}

// A pipe would wait for a writer.
OpenFile::OpenFile(const std::filesystem::path& path)
    : descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor < 0) {
    throw SystemError("open", path, errno);
  }
}

OpenFile::~OpenFile() {
  close(descriptor);
}

std::unique_lock<std::mutex> brief_lock() {
  return std::unique_lock(brief_state().mutex);
}

// Delegating makes the destructor run if the rest throws.
FolderLock::FolderLock(const std::filesystem::path& folder, int64_t token) : FolderLock() {
  int error = 0;
  {
    const std::unique_lock lock = brief_lock();
    brief_state().folder_locks.insert(&descriptor_);
    descriptor_ = open((folder / kLockName).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    error = descriptor_ < 0 ? errno : 0;
  }
  if (error == 0 &&
      (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 ||
       pwrite(descriptor_, &token, sizeof(token), 0) < 0 || fsync(descriptor_) != 0)) {
    error = errno;
  }
  if (error == EWOULDBLOCK) {
    throw std::runtime_error(
        joined("another publisher is using ", folder,
               ". Close that one, or use another folder. Of ranks that have no sharded embedding, "
               "let only one publish"));
  }
  if (error != 0) {
    throw SystemError("lock", folder, error);
  }
  for (const std::string& name : names_in(folder)) {
    name.starts_with(kDraftPrefix) ? void(unlink((folder / name).c_str())) : void();
  }
}

int64_t FolderLock::token_in(const std::filesystem::path& folder) {
  int64_t token = 0;
  std::ifstream(folder / kLockName, std::ios::binary)
      .read(reinterpret_cast<char*>(&token), sizeof(token));
  return token;
}

FolderLock::~FolderLock() {
  const std::unique_lock lock = brief_lock();
  brief_state().folder_locks.erase(&descriptor_);
  flock(descriptor_, LOCK_UN);  // a child that is about to run a program may still have a copy
  close(descriptor_);
}

}  // namespace pinion::serving
