#include "backend/files/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <string_view>
#include <system_error>
#include <utility>

#include "backend/files/errors.h"

namespace pinion {
namespace {

// A file's time may be too coarse to show a write, so its start is compared too. That has the
// header, and in it the checksum of the data.
constexpr size_t kComparedBytes = 1024;

// The signal handler walks these without a lock, so they are reused and never freed.
struct Watched {
  Watched* next = nullptr;
  std::atomic<bool> taken = true;
  std::atomic<char*> begin = nullptr;  // set last, and cleared first
  std::atomic<size_t> size = 0;
  std::atomic<bool> changed = false;
  int descriptor = -1;
  timespec modified{};
  std::string start;
  std::string name;
};

std::atomic<Watched*> all_watched = nullptr;

Watched& take_watched() {
  for (Watched* each = all_watched; each != nullptr; each = each->next) {
    if (!each->taken.exchange(true)) {
      return *each;
    }
  }
  auto* added = new Watched;
  while (!all_watched.compare_exchange_weak(added->next, added)) {
  }
  return *added;
}

void release(Watched* watched) {
  if (char* begin = watched->begin.exchange(nullptr)) {
    munmap(begin, watched->size);
  }
  if (watched->descriptor >= 0) {
    close(std::exchange(watched->descriptor, -1));
  }
  watched->changed = false;
  watched->taken = false;
}

Watched* watched_at(const void* address) {
  for (Watched* each = all_watched; each != nullptr; each = each->next) {
    const char* begin = each->begin;
    const uintptr_t offset =
        reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(begin);
    if (begin != nullptr && offset < each->size && each->begin == begin) {
      return each;
    }
  }
  return nullptr;
}

void handle_bus_error(const struct sigaction& earlier_handler, int signal, siginfo_t* info,
                      void* context) {
  const int error = errno;
  Watched* watched = info->si_code == BUS_ADRERR ? watched_at(info->si_addr) : nullptr;
  if (watched != nullptr) {
    watched->changed = true;
    if (mmap(watched->begin, watched->size, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0) != MAP_FAILED) {
      errno = error;
      return;
    }
  }
  if (earlier_handler.sa_handler == SIG_DFL || earlier_handler.sa_handler == SIG_IGN) {
    sigaction(signal, &earlier_handler, nullptr);
    (void)raise(signal);
  } else if ((static_cast<unsigned>(earlier_handler.sa_flags) & unsigned{SA_SIGINFO}) != 0) {
    earlier_handler.sa_sigaction(signal, info, context);
  } else {
    earlier_handler.sa_handler(signal);
  }
}

// A DataLoader's worker and Python's faulthandler install handlers later, which would end the
// process, so ours is then installed again. Theirs may pass a signal on to the one that they
// replaced. Each installation therefore has a function of its own, or the chain would be a loop.
constexpr size_t kMostInstallations = 32;
std::array<struct sigaction, kMostInstallations> earlier_handlers;
std::atomic<size_t> installations = 0;

template <size_t Index>
void on_bus_error(int signal, siginfo_t* info, void* context) {
  handle_bus_error(earlier_handlers[Index], signal, info, context);
}

constexpr auto kHandlers = []<size_t... Index>(std::index_sequence<Index...>) {
  return std::array{&on_bus_error<Index>...};
}(std::make_index_sequence<kMostInstallations>());

// Renaming or deleting the file changes none of these.
bool is_as_mapped(const Watched& watched) {
  struct stat now{};
  return fstat(watched.descriptor, &now) == 0 && std::cmp_equal(now.st_size, watched.size.load()) &&
         now.st_mtim.tv_sec == watched.modified.tv_sec &&
         now.st_mtim.tv_nsec == watched.modified.tv_nsec &&
         std::string_view(watched.begin, watched.start.size()) == watched.start;
}

bool is_intact(Watched& watched) {
  if (!watched.changed && !is_as_mapped(watched)) {
    watched.changed = true;
  }
  return !watched.changed;
}

void check(Watched& watched) {
  if (!is_intact(watched)) {
    throw std::runtime_error(
        joined("the file ", watched.name,
               " was overwritten, or became unreadable, while a table was mapped from it. Load it "
               "again, or refresh its reader. To replace a file that is in use, use save_file() or "
               "rename a new file over it, as mv does and cp does not"));
  }
}

void check_system(bool succeeded) {
  if (!succeeded) {
    throw std::system_error(errno, std::generic_category(), "cannot map a file");
  }
}

}  // namespace

void handle_bus_errors() {
  struct sigaction action{};
  if (sigaction(SIGBUS, nullptr, &action) != 0 ||
      std::ranges::count(kHandlers, action.sa_sigaction) > 0) {
    return;
  }
  if (const size_t index = installations++; index < kMostInstallations) {
    action = {};
    action.sa_sigaction = kHandlers[index];
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGBUS, &action, &earlier_handlers[index]);
  }
}

FileMapping::FileMapping(int descriptor, const std::string& name) {
  struct stat status{};
  require(fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode), "it is not a file");
  require(status.st_size > 0, "it is empty");
  handle_bus_errors();
  const std::shared_ptr<Watched> watched(&take_watched(), release);
  watched->name = name;
  watched->size = status.st_size;
  watched->modified = status.st_mtim;
  watched->descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  check_system(watched->descriptor >= 0);
  void* start = mmap(nullptr, status.st_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                     descriptor, 0);
  check_system(start != MAP_FAILED);
  bytes = {watched->begin = static_cast<char*>(start), watched->size};
  owner = watched;
  // A safetensors file starts with its header's length. What follows that may be written to.
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), std::min(sizeof(length), bytes.size()));
  watched->start.assign(bytes.data(), std::min({length, bytes.size(), kComparedBytes}));
}

bool FileMapping::is_intact() const {
  return pinion::is_intact(*static_cast<Watched*>(owner.get()));
}

void FileMapping::check() const {
  pinion::check(*static_cast<Watched*>(owner.get()));
}

const void* mapping_at(const void* address) {
  const Watched* watched = watched_at(address);
  return watched != nullptr ? watched->begin.load() : nullptr;
}

void check_mapping(const void* address) {
  if (Watched* watched = watched_at(address)) {
    handle_bus_errors();
    check(*watched);
  }
}

std::optional<int> descriptor_of_mapping(const void* address) {
  const Watched* watched = watched_at(address);
  return watched != nullptr ? std::optional(watched->descriptor) : std::nullopt;
}

}  // namespace pinion
