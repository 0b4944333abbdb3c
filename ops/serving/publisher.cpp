#include "ops/serving/publisher.h"

#include <ATen/ops/arange.h>

#include <algorithm>
#include <exception>
#include <system_error>

#include "backend/torch/errors.h"
#include "ops/hash/relabel.h"
#include "ops/serving/table_parts.h"

namespace pinion::serving {
namespace {

using embedding::Changes;

// It bounds the number of files, and how long an erased id stays in them.
constexpr int64_t kMostDeltas = 255;

int64_t random_number() {
  return static_cast<int64_t>((hash::fresh_seed() >> 1U) | 1U);
}

std::string message_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
}

// It is empty unless the padding could be one of the table's ids.
Keys padding_in(const PublishedModule& module, const embedding::Index& index) {
  const hash::KeyType type = index.type();
  const at::Tensor none = at::arange(0);
  if (!module.padding || (index.rows() == 0 && module.padding->category != type.category())) {
    return index.keys(none);
  }
  const auto [id, valid] = hash::encode_query_as(*module.padding, type, false);
  const auto [number, exact] = hash::cast_exactly(id.items.view(-1), type.dtype);
  const at::Tensor fits = hash::both(valid, exact);
  return !fits.defined() || fits.item<bool>() ? Keys(number, id.text) : index.keys(none);
}

}  // namespace

// One rank's part of the next version. It keeps the tables locked.
class Publisher::Draft {
 public:
  Draft(Publisher& publisher, std::vector<PublishedModule> modules)
      : publisher_(publisher), modules_(std::move(modules)), parts_(publisher.bits_) {
    TORCH_CHECK_VALUE(!modules_.empty(), "the model has no HashEmbedding or HashEmbeddingBag");
    TORCH_CHECK_VALUE(std::ssize(modules_) <= kMaxModules, "a publisher takes at most ",
                      kMaxModules, " embeddings, and the model has ", modules_.size());
    std::vector<embedding::Table*> distinct;
    for (const PublishedModule& module : modules_) {
      std::ranges::count(distinct, module.table.get()) == 0 ? distinct.push_back(module.table.get())
                                                            : void();
    }
    locks_ = embedding::Table::lock_together(distinct);
    const embedding::PlainTensors plain;
    for (size_t i = 0; i < modules_.size(); ++i) {
      const size_t table = std::ranges::find(distinct, modules_[i].table.get()) - distinct.begin();
      naming(modules_[i], [&] { add(modules_[i], c10::str("module.", i, "."), table); });
    }
    parts_.metadata.insert({{"modules", std::to_string(modules_.size())},
                            {"tables", std::to_string(distinct.size())}});
    description_.insert(parts_.metadata.begin(), parts_.metadata.end());
  }

  // The same on all ranks, if they have the same model.
  [[nodiscard]] int64_t layout() const {
    return static_cast<int64_t>(safetensors::checksum(layout_));
  }

  // Deltas may add up to the size of their base, and both together to twice that of a new base.
  bool needs_base() {
    const Chain& chain = publisher_.chain_;
    const int64_t deltas = publisher_.last_version_ - chain.base_version;
    if (chain.number == 0 || deltas >= kMostDeltas || description_ != chain.description ||
        std::ranges::any_of(tables_, [](const Part& part) { return part.changes->is_lost(); }) ||
        !has_files(chain)) {
      return true;
    }
    const embedding::PlainTensors plain;
    for (Part& part : tables_) {
      part.changed = part.changes->changed(part.hashes);
      part.removed = part.changes->removed(part.contents.index);
      delta_bytes_ += (std::ssize(part.changed) * part.id_bytes) +
                      (part.removed.count() * int64_t{sizeof(uint64_t)});
    }
    const int64_t all = chain.delta_bytes + delta_bytes_;
    return all > chain.base_bytes || chain.base_bytes + all > 2 * whole_bytes_;
  }

  void write(const FileName& name, int64_t chain) {
    const embedding::PlainTensors plain;
    FileParts parts = name.is_base ? parts_ : FileParts(publisher_.bits_);
    for (Part& part : tables_) {
      const auto& [index, weight] = part.contents;
      naming(*part.module, [&] {
        if (name.is_base) {
          parts.add_whole(part.prefix, index, weight);
        } else {
          parts.add_rows(part.prefix, index, weight, part.changed);
          parts.add_keys(part.prefix + "removed", part.prefix + "removed_text", part.removed);
        }
      });
    }
    parts.metadata.insert({{"type", "Published"},
                           {"stream", std::to_string(publisher_.stream_)},
                           {"chain", std::to_string(chain)},
                           {"version", std::to_string(name.version)},
                           {"part", name.is_base ? "base" : "delta"},
                           {"rank", std::to_string(name.rank)},
                           {"ranks", std::to_string(name.ranks)}});
    parts.write(publisher_.folder_ / name.text());
  }

  void accept(const FileName& name, int64_t chain) noexcept {
    for (Part& part : tables_) {
      part.changes->accept(std::move(part.hashes));
    }
    publisher_.changes_ = std::move(changes_);
    publisher_.chain_.delta_bytes += delta_bytes_;
    if (name.is_base) {
      publisher_.chain_ = {chain, name.version, std::move(description_), whole_bytes_};
    }
  }

 private:
  struct Part {
    const PublishedModule* module;  // the first that has the table
    std::string prefix;
    std::shared_ptr<Changes> changes;
    embedding::Table::Contents contents;
    int64_t id_bytes;  // of a word and a row
    HugeVector<uint64_t> hashes;
    std::vector<int64_t> changed{};
    Keys removed{at::Tensor()};
  };

  template <class Action>
  static void naming(const PublishedModule& module, const Action& action) {
    try {
      action();
    } catch (c10::Error& error) {
      error.add_context(c10::str("in the embedding '", module.name, "'"));
      throw;
    }
  }

  // A delta is of no use if someone has deleted what it follows.
  [[nodiscard]] bool has_files(const Chain& chain) const {
    const Ranks& ranks = publisher_.ranks_;
    std::error_code error;
    for (int64_t version = chain.base_version; version <= publisher_.last_version_; ++version) {
      const FileName name{version, version == chain.base_version, ranks.rank, ranks.count};
      if (!exists(publisher_.folder_ / name.text(), error)) {
        return false;
      }
    }
    return true;
  }

  void add(const PublishedModule& module, const std::string& prefix, size_t table) {
    parts_.metadata.insert(
        {{prefix + "name", module.name},
         {prefix + "table", std::to_string(table)},
         {prefix + "mode", module.mode},
         {prefix + "include_last_offset", module.include_last_offset ? "1" : "0"}});
    const std::string own = c10::str("table.", table, ".");
    parts_.metadata[own + "shards"] = std::to_string(module.is_shard ? publisher_.ranks_.count : 1);
    layout_ += c10::str(module.name, " ", table, " ", module.mode, " ", module.is_shard, "\n");
    if (!module.is_shard && publisher_.ranks_.rank != 0) {
      return;
    }
    const Part& part = part_of(module, own);
    const at::Tensor& weight = part.contents.weight;
    const at::ScalarType dtype = weight.scalar_type();
    TORCH_CHECK_TYPE((module.mode.empty() && publisher_.bits_ == 0) ||
                         (weight.is_floating_point() && weight.element_size() > 1),
                     "only rows of float16, bfloat16, float32 or float64 can be pooled or "
                     "quantised for serving, not ",
                     dtype);
    layout_ += module.is_shard ? c10::str(dtype, " ", weight.size(1), " ", publisher_.bits_) : "";
    const Keys padding = padding_in(module, part.contents.index);
    parts_.add_keys(prefix + "padding", prefix + "padding_text", padding);
    const at::Tensor bytes = padding.text.value_or(padding.items);
    description_[prefix + "padding"] = c10::str(
        padding.count(),
        std::string_view(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()));
  }

  const Part& part_of(const PublishedModule& module, const std::string& prefix) {
    if (const auto known = std::ranges::find(tables_, prefix, &Part::prefix);
        known != tables_.end()) {
      return *known;
    }
    const auto handle = module.table->handle().item<int64_t>();
    const auto kept = publisher_.changes_.find(handle);
    const auto& changes = changes_[handle] =
        kept != publisher_.changes_.end() ? kept->second : std::make_shared<Changes>();
    const embedding::Table::Contents contents = module.table->watch(changes);
    const int64_t id_bytes = int64_t{sizeof(uint64_t)} + parts_.bytes_of_row(contents.weight);
    parts_.describe(prefix, contents.index.type(), contents.weight);
    description_[prefix + "handle"] = std::to_string(handle);
    whole_bytes_ +=
        (contents.index.rows() * id_bytes) +
        static_cast<int64_t>(hash::bucket_count_for(contents.index.rows()) * hash::kLineBytes);
    return tables_.emplace_back(Part{&module, prefix, changes, contents, id_bytes,
                                     embedding::hashes_of_rows(contents.weight)});
  }

  Publisher& publisher_;
  const std::vector<PublishedModule> modules_;
  std::vector<std::unique_lock<UseLock>> locks_;
  std::vector<Part> tables_;  // that this rank writes
  std::map<int64_t, std::shared_ptr<Changes>> changes_;
  FileParts parts_;                    // what a base has besides its tables
  safetensors::Metadata description_;  // a change in which needs a new base
  std::string layout_;
  int64_t whole_bytes_ = 0;  // without the text of strings, as is the next
  int64_t delta_bytes_ = 0;
};

Publisher::Publisher(const std::filesystem::path& folder, int64_t bits, Ranks ranks)
    : folder_(std::filesystem::absolute(folder)), bits_(bits), ranks_(std::move(ranks)) {
  token_ = together([&] {
    const int64_t token = random_number();
    if (std::error_code error; ranks_.rank == 0) {
      create_directories(folder_, error);
      error ? throw SystemError("make", folder_, error.value()) : lock_.emplace(folder_, token);
    }
    return token;
  })[0];
  Lineage lineage;
  last_version_ = together([&] {
    TORCH_CHECK_VALUE(FolderLock::token_in(folder_) == token_,
                      "every rank must publish to one folder that they share, but this one's ",
                      folder_, " is not rank 0's");
    return (lineage = lineage_of(folder_)).last_version;
  })[0];
  stream_ = together([&] { return lineage.stream != 0 ? lineage.stream : random_number(); })[0];
}

std::vector<int64_t> Publisher::together(const std::function<int64_t()>& action) const {
  if (ranks_.count == 1) {
    return {with_torch_errors(action)};
  }
  Ranks::Status own;
  std::exception_ptr thrown;
  try {
    own.second = with_torch_errors(action);
  } catch (const std::exception& error) {
    own.first = "it cannot publish: " + message_of(error);
    thrown = std::current_exception();
  }
  std::vector<int64_t> results;
  for (const auto& [error, result] : ranks_.gather(own)) {
    thrown ? std::rethrow_exception(thrown) : void();
    TORCH_CHECK(error.empty(), "on rank ", results.size(), ", ", error);
    results.push_back(result);
  }
  return results;
}

int64_t Publisher::publish(const std::function<std::vector<PublishedModule>()>& modules,
                           bool whole) {
  std::unique_ptr<Draft> draft;
  const std::vector<int64_t> layouts = together([&] {
    TORCH_CHECK(FolderLock::token_in(folder_) == token_, "the folder ", folder_,
                " or its file .lock has been deleted or replaced. Close this publisher, and make a "
                "new one");
    draft = std::make_unique<Draft>(*this, modules());
    return draft->layout();
  });
  TORCH_CHECK_VALUE(
      std::ranges::count(layouts, layouts[0]) == ranks_.count,
      "every rank must publish the same embeddings, under the same names and with the same bits");
  const std::vector<int64_t> chains =
      together([&] { return whole || draft->needs_base() ? random_number() : 0; });
  const bool is_base = std::ranges::max(chains) != 0;
  const int64_t chain = is_base ? std::ranges::max(chains) : chain_.number;
  const FileName name{last_version_ + 1, is_base, ranks_.rank, ranks_.count};
  try {
    together([&] { return draft->write(name, chain), 0; });
  } catch (...) {
    // A copy of the folder may have some ranks' files of this version, so its number is used up.
    if (std::error_code error; ranks_.count > 1) {
      remove(folder_ / name.text(), error);
      last_version_ = name.version;
      chain_.number = 0;
    }
    throw;
  }
  draft->accept(name, chain);
  draft.reset();
  is_base ? remove_before(folder_, name.version) : void();
  return last_version_ = name.version;
}

}  // namespace pinion::serving
