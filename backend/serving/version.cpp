#include "backend/serving/version.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "backend/files/errors.h"

namespace pinion::serving {
namespace {

using safetensors::Contents;

constexpr const char* kForeign =
    "it is from another folder's publisher. Keep only one publisher's files in a folder, and if "
    "they have been replaced, open a new reader";
constexpr const char* kOtherBase =
    "it follows another base than this reader's. If the folder has been restored from a backup, "
    "open a new reader";

template <class Action>
auto naming(const std::filesystem::path& path, const Action& action) {
  try {
    return action();
  } catch (const CutShort& fault) {
    throw CutShort(joined("cannot read ", path, ": ", fault.what()));
  } catch (const std::invalid_argument& fault) {
    throw std::invalid_argument(joined("cannot read ", path, ": ", fault.what()));
  }
}

// A copy begins as an empty file, which the parser would take for one of another format.
size_t size_of(const OpenFile& file) {
  struct stat status{};
  require(fstat(file.descriptor, &status) == 0 && S_ISREG(status.st_mode), "it is not a file");
  return status.st_size > int64_t{sizeof(uint64_t)} ? status.st_size
                                                    : throw CutShort("it is cut short");
}

FileMapping mapping_of(const std::filesystem::path& path) {
  const OpenFile file(path);
  (void)size_of(file);
  return {file.descriptor, joined(path)};
}

std::pair<std::shared_ptr<const void>, std::string_view> copy_of(
    const std::filesystem::path& path) {
  const OpenFile file(path);
  const size_t size = size_of(file);
  const std::shared_ptr<std::byte> memory(map_pages(size),
                                          [size](std::byte* pages) { munmap(pages, size); });
  size_t done = 0;
  for (ssize_t got = 1; done < size && got != 0; done += std::max<ssize_t>(got, 0)) {
    got = read(file.descriptor, memory.get() + done, size - done);
    if (got < 0 && errno != EINTR) {
      throw SystemError("read", path, errno);
    }
  }
  return {memory, {reinterpret_cast<const char*>(memory.get()), done}};
}

void check_name(const Contents& file, const FileName& name) {
  require(file.text("type") == "Published", "it is not a publisher's");
  const FileName own{file.count("version"), file.text("part") == "base", file.count("rank"),
                     file.count("ranks")};
  require(own == name, "it is out of order: it was published as ", own.text());
}

std::string prefix_of(const char* what, int64_t index) {
  return what + ("." + std::to_string(index) + ".");
}

}  // namespace

Version Version::of_saved_file(const std::filesystem::path& path, const PinionThreads& threads) {
  return naming(path, [&] {
    const auto base = std::make_shared<Base>(Base{{mapping_of(path)}, {""}, {{"", Module()}}});
    const Shard shard(read_saved_table(Contents(base->mappings[0], true, threads)));
    Version version;
    version.number_ = 1;
    version.base_ = base;
    version.tables_.push_back({{shard}, {shard.base().key_dtype}});
    return version;
  });
}

Version Version::of_base(const std::filesystem::path& folder, FileName first,
                         const PinionThreads& threads) {
  const auto base = std::make_shared<Base>();
  Version version;
  version.number_ = first.version;
  version.base_ = base;
  std::vector<Contents> files;
  for (FileName name = first; name.rank < name.ranks; ++name.rank) {
    naming(folder / name.text(), [&] {
      base->mappings.push_back(mapping_of(folder / name.text()));
      version.read_base(files.emplace_back(base->mappings.back(), false, threads), name, *base);
    });
  }
  // Only now, so that waiting for one rank's file does not read the others' again and again.
  for (FileName name = first; name.rank < name.ranks; ++name.rank) {
    naming(folder / name.text(), [&] {
      files[name.rank].verify(threads);
      base->mappings[name.rank].is_intact() ? void() : throw CutShort("it is being written");
    });
  }
  return version;
}

void Version::read_base(const Contents& file, const FileName& name, Base& base) {
  check_name(file, name);
  const int64_t modules = file.count("modules");
  require(modules <= kMaxModules && file.count("tables") <= modules, "it has more than ",
          kMaxModules, " embeddings, or tables that none has");
  if (name.rank == 0) {
    stream_ = file.count("stream");
    base.chain = file.count("chain");
    tables_.resize(file.count("tables"));
  }
  require(file.count("stream") == stream_ && file.count("chain") == base.chain,
          "it is not from the publisher of rank 0's file");
  for (int64_t index = 0; auto& [shards, id_dtypes] : tables_) {
    const std::string prefix = prefix_of("table", index++);
    if (name.rank > 0 && file.count(prefix + "shards") == 1) {
      require(shards.size() == 1, "its table ", index - 1, " is not sharded as the others are");
      continue;
    }
    const Shard& shard = shards.emplace_back(read_table(file, prefix, true));
    // NOLINTBEGIN(bugprone-unchecked-optional-access): read_table() has required them.
    const auto& rows = shard.base().rows.value();
    const auto& like = shards[0].base().rows.value();
    // NOLINTEND(bugprone-unchecked-optional-access)
    const auto is_unlike = [&](const Shard& other) {
      return !shard.is_open() && !other.is_open() &&
             hash::category_of(shard.base().kind) != hash::category_of(other.base().kind);
    };
    require(rows.stored && rows.row_shape.size() == 1 && shard.row_bytes() > 0 &&
                shard.row_bytes() == shards[0].row_bytes() &&
                std::tie(rows.dtype, rows.bits, rows.row_shape) ==
                    std::tie(like.dtype, like.bits, like.row_shape) &&
                std::ssize(shards) == name.rank + 1 && std::ranges::none_of(shards, is_unlike),
            "its table ", index - 1, " lacks rows, or is unlike the other ranks'");
    id_dtypes.push_back(file.text(prefix + "id_dtype"));
  }
  for (int64_t index = 0; index < modules; ++index) {
    const std::string prefix = prefix_of("module", index);
    const std::string& own = file.text(prefix + "name");
    const auto [module, is_new] = base.modules.try_emplace(
        own, Module{static_cast<size_t>(file.count(prefix + "table")), file.text(prefix + "mode"),
                    file.count(prefix + "include_last_offset") != 0});
    require(is_new == (name.rank == 0) && module->second.table < tables_.size(), "its embedding '",
            own, "' is repeated, has no table, or is not on every rank");
    is_new ? base.names.push_back(own) : void();
    const Shard& shard = tables_[module->second.table].shards.back();
    if (const Query padding = shard.keys_in(file, prefix + "padding", prefix + "padding_text");
        padding.count == 1 && !shard.is_open()) {
      module->second.padding.push_back(padding);
    }
  }
}

LoadedDelta Version::read_delta(const std::filesystem::path& folder, const FileName& name,
                                const PinionThreads& threads) const {
  return naming(folder / name.text(), [&] {
    const auto [memory, bytes] = copy_of(folder / name.text());
    const Contents file(bytes);
    check_name(file, name);
    require(file.count("stream") == stream_, kForeign);
    require(file.count("chain") == base_->chain, kOtherBase);
    file.verify(threads);
    LoadedDelta loaded{memory, {}};
    for (const Table& table : tables_) {
      const std::string prefix = prefix_of("table", std::ssize(loaded.tables));
      loaded.tables.push_back(name.rank < std::ssize(table.shards)
                                  ? table.shards[name.rank].delta_in(file, prefix)
                                  : Delta());
    }
    return loaded;
  });
}

void Version::check_origin(const std::filesystem::path& folder, const FileName& name,
                           bool is_own) const {
  const std::filesystem::path path = folder / name.text();
  std::pair origin(stream_, base_->chain);
  try {
    const FileMapping mapping = mapping_of(path);
    const Contents file({mapping.bytes.data(), mapping.bytes.size()});
    origin = {file.count("stream"), file.count("chain")};
  } catch (const std::invalid_argument&) {  // NOLINT(bugprone-empty-catch): it tells nothing.
  }
  require(origin.first == stream_, "cannot read ", path, ": ", kForeign);
  require(!is_own || origin.second == base_->chain, "cannot read ", path, ": ", kOtherBase);
}

Version Version::after(std::span<const LoadedDelta> files, const PinionThreads& threads) const {
  Version next = *this;
  next.number_ += std::ssize(files) / ranks();
  for (const LoadedDelta& file : files) {
    next.deltas_.push_back(file.memory);
  }
  handle_bus_errors();
  for (size_t index = 0; index < tables_.size(); ++index) {
    for (size_t rank = 0; Shard& shard : next.tables_[index].shards) {
      std::vector<Delta> deltas;
      for (size_t file = rank++; file < files.size(); file += ranks()) {
        deltas.push_back(files[file].tables[index]);
      }
      shard.apply(deltas, threads);
    }
  }
  check();
  return next;
}

const Module& Version::module(std::string_view name) const {
  if (const auto found = base_->modules.find(name); found != base_->modules.end()) {
    return found->second;
  }
  constexpr size_t kMostListed = 20;
  std::string known;
  for (const std::string& each : std::span(names()).first(std::min(names().size(), kMostListed))) {
    known += joined(known.empty() ? "'" : ", '", each, "'");
  }
  throw std::out_of_range(joined("there is no table '", name, "': ",
                                 number_ == 0
                                     ? "nothing has been published yet. Refresh the reader later"
                                     : joined("version ", number_, " has ", known,
                                              names().size() > kMostListed ? " and more" : "")));
}

bool Version::is_intact() const {
  handle_bus_errors();
  return std::ranges::all_of(base_->mappings, &FileMapping::is_intact);
}

void Version::check() const {
  std::ranges::for_each(base_->mappings, &FileMapping::check);
}

}  // namespace pinion::serving
