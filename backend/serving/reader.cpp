#include "backend/serving/reader.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <exception>
#include <optional>
#include <ranges>

#include "backend/files/errors.h"

namespace pinion::serving {
namespace {

// One look at the folder.
class Search {
 public:
  Search(const std::filesystem::path& folder, const Version& present, const PinionThreads& threads)
      : folder_(folder), threads_(threads), files_(list_files(folder)) {
    const bool is_intact = present.is_intact();
    for (const FileName& name : std::views::reverse(files_)) {
      if (!found && name.is_base && name.rank == 0 &&
          (name.version > present.number() || !is_intact) && has_all(name)) {
        attempt([&] {
          present.number() > 0 ? present.check_origin(folder, name, false) : void();
          found = Version::of_base(folder, name, threads);
        });
      }
    }
    if (found || (is_intact && present.number() > 0)) {
      follow(found ? *found : present);
    }
    if (found && found->number() < present.number()) {  // a reader never goes back
      found.reset();
    }
    if (found && present.number() == 0) {
      check_all_bases(*found);
    } else if (!found && !fault && present.number() > 0 && !files_.empty()) {
      attempt([&] { check_still_followed(present); });
    }
  }

  [[nodiscard]] int64_t newest() const { return files_.empty() ? 0 : files_.back().version; }

  std::optional<Version> found;
  std::exception_ptr fault;    // the first
  bool has_lost_file = false;  // the publisher has started a new base since the listing

 private:
  [[nodiscard]] bool has_all(FileName name) const {
    while (name.rank < name.ranks && std::ranges::binary_search(files_, name)) {
      ++name.rank;
    }
    return name.rank == name.ranks;
  }

  template <class Action>
  bool attempt(const Action& action) {
    try {
      action();
      return true;
    } catch (const CutShort&) {  // NOLINT(bugprone-empty-catch): it may be on its way.
    } catch (const std::invalid_argument&) {
      fault = fault ? fault : std::current_exception();
    } catch (const SystemError& error) {
      has_lost_file |= error.number == ENOENT;
      fault = fault || error.number == ENOENT ? fault : std::current_exception();
    }
    return false;
  }

  // A new reader cannot tell which of two publishers is meant.
  void check_all_bases(const Version& chosen) {
    for (const FileName& name : files_) {
      if (name.is_base && name.rank == 0 &&
          !attempt([&] { chosen.check_origin(folder_, name, false); }) && fault) {
        found.reset();
        return;
      }
    }
  }

  // Another publisher's versions may have numbers that this reader has passed.
  void check_still_followed(const Version& present) const {
    present.check_origin(folder_, files_.back(), newest() <= present.number());
    const auto written = [&](const FileName& name) {
      std::error_code error;
      return name.is_base ? last_write_time(folder_ / name.text(), error)
                          : std::filesystem::file_time_type::min();
    };
    present.check_origin(folder_, std::ranges::max(files_, {}, written), false);
  }

  void follow(const Version& from) {
    std::vector<LoadedDelta> loaded;
    const auto read = [&](FileName name) {
      for (; name.rank < name.ranks; ++name.rank) {
        loaded.push_back(from.read_delta(folder_, name, threads_));
      }
    };
    for (FileName name{from.number() + 1, false, 0, from.ranks()};
         has_all(name) && attempt([&] { read(name); });) {
      ++name.version;
    }
    loaded.resize(loaded.size() / from.ranks() * from.ranks());
    if (!loaded.empty()) {
      found = from.after(loaded, threads_);
    }
  }

  const std::filesystem::path& folder_;
  const PinionThreads& threads_;
  const std::vector<FileName> files_;
};

}  // namespace

Reader::Reader(const std::filesystem::path& path, const PinionThreads& threads)
    : path_(path.empty() ? path : std::filesystem::absolute(path)),
      threads_(threads),
      is_folder_(access((path_ / ".").c_str(), F_OK) == 0 && !path.empty()) {
  is_folder_ ? void(refresh())
             : void(version_ = std::make_shared<Version>(Version::of_saved_file(path_, threads)));
}

// Two at once may do the same work, but neither waits, and a fork finds no lock taken.
Reader::Progress Reader::refresh() {
  constexpr int kMostLooks = 4;
  for (int look = 1;; ++look) {
    const std::shared_ptr<const Version> present = snapshot();
    std::shared_ptr<const Version> next;
    int64_t newest = 1;
    if (is_folder_) {
      Search search(path_, *present, threads_);
      if (search.has_lost_file && look < kMostLooks) {
        continue;
      }
      if (!search.found && search.fault) {
        std::rethrow_exception(search.fault);
      }
      next = search.found ? std::make_shared<Version>(*std::move(search.found)) : nullptr;
      newest = search.newest();
    } else if (!present->is_intact()) {
      next = std::make_shared<Version>(Version::of_saved_file(path_, threads_));
    }
    const std::unique_lock lock = brief_lock();
    if (next != nullptr && (version_ == present || next->number() > version_->number())) {
      version_.swap(next);  // the old one is freed after the lock is
    }
    newest_ = newest;
    return {version_->number(), newest};
  }
}

std::shared_ptr<const Version> Reader::snapshot() const {
  const std::unique_lock lock = brief_lock();
  return version_;
}

}  // namespace pinion::serving
