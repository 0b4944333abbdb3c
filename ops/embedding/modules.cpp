#include "ops/embedding/modules.h"

#include <ATen/ops/empty.h>
#include <pinion/nn.h>

#include <unordered_map>

#include "ops/embedding/lookups.h"

namespace pinion::embedding {
namespace {

// fork_safe_mutex() guards it. It is never destroyed, as modules may outlive static destructors.
auto* const tables_by_weight = new std::unordered_map<const void*, std::weak_ptr<Table>>;

}  // namespace

std::shared_ptr<Table> table_of(const at::Tensor& weight) {
  const std::scoped_lock lock(fork_safe_mutex());
  const auto found = tables_by_weight->find(weight.unsafeGetTensorImpl());
  return found != tables_by_weight->end() ? found->second.lock() : nullptr;
}

// LibTorch has no hooks for its initializers and optimizers, so they show only as writes.
struct OwnedTable {
  explicit OwnedTable(const Settings& settings)
      : weight(at::empty({0, std::max<int64_t>(settings.width, 0)})),
        table(Table::create(settings, weight,
                            {.check_change = std::bind_front(&OwnedTable::check, this),
                             .check_load = {},
                             .while_waiting = {}},
                            {})) {
    const std::scoped_lock lock(fork_safe_mutex());
    (*tables_by_weight)[weight.unsafeGetTensorImpl()] = table;
  }

  ~OwnedTable() {
    const std::scoped_lock lock(fork_safe_mutex());
    tables_by_weight->erase(weight.unsafeGetTensorImpl());
  }

  OwnedTable(const OwnedTable&) = delete;
  OwnedTable& operator=(const OwnedTable&) = delete;

  void check(const at::Tensor& /*weight*/, bool reassigns) {
    const bool is_written = table->foreign_writes() != accepted_writes;
    TORCH_CHECK(!is_written || has_had_rows || weight.size(0) > 0,
                "the embedding's weight was written while it had no rows, as by torch::nn::init, "
                "which would "
                "have no effect. Use the module's initialize_normal() or initialize_uniform()");
    TORCH_CHECK(!is_written || !reassigns,
                "the embedding cannot evict or erase ids, as its weight has been written from "
                "outside. A torch::optim "
                "optimizer would keep a row's state for the next id. Use pinion::optim, and "
                "update() to set rows");
    has_had_rows = true;
  }

  void accept_writes() { accepted_writes = table->foreign_writes(); }

  at::Tensor weight;
  std::shared_ptr<Table> table;
  std::atomic<int64_t> accepted_writes = 0;
  bool has_had_rows = false;  // the table's lock guards it
};

}  // namespace pinion::embedding

namespace pinion::nn {

HashEmbeddingBase::HashEmbeddingBase(const HashEmbeddingOptions& options)
    : options_(options),
      owned_(std::make_shared<embedding::OwnedTable>(
          embedding::Settings{.width = options.embedding_dim(),
                              .seed = options.seed(),
                              .init_std = options.init_std(),
                              .min_count = options.min_count(),
                              .max_rows = options.max_rows(),
                              .eviction = options.eviction()})) {
  TORCH_CHECK_VALUE(!options.padding_idx() || options.padding_idx()->count() == 1,
                    "padding_idx must be one id");
  weight = register_parameter("weight", owned_->weight);
}

HashEmbeddingBase::~HashEmbeddingBase() = default;

embedding::Table& HashEmbeddingBase::own_table() const {
  TORCH_CHECK(weight.is_same(owned_->weight),
              "an embedding's weight cannot be assigned; use share_table()");
  return *owned_->table;
}

embedding::Mode HashEmbeddingBase::mode() const {
  const std::optional<Keys>& padding = options_.padding_idx();
  return {.training = is_training(),
          .growing = growing,
          .sparse = options_.sparse(),
          .padding = padding ? std::optional(own_table().column_of(*padding)) : std::nullopt};
}

Keys HashEmbeddingBase::keys() const {
  const Keys keys = own_table().keys().first;
  return keys.text ? keys : keys.to(weight.device());
}

at::Tensor HashEmbeddingBase::find(const Keys& ids) const {
  return own_table().find(own_table().column_of(ids), mode().padding).to(weight.device());
}

void HashEmbeddingBase::update(const Keys& ids, const at::Tensor& rows) {
  own_table().update(own_table().column_of(ids), rows, mode().padding);
}

at::Tensor HashEmbeddingBase::erase(const Keys& ids) {
  return own_table().erase(own_table().column_of(ids));
}

int64_t HashEmbeddingBase::expire(int64_t idle_calls) {
  return own_table().expire(idle_calls).shape[0];
}

void HashEmbeddingBase::follow(const HashEmbeddingBase& other) {
  owned_->accept_writes();  // an average is written, and has no optimizer
  own_table().follow(other.own_table());
}

void HashEmbeddingBase::reset_parameters() {
  own_table().clear();
}

void HashEmbeddingBase::initialize_normal(double mean, double deviation) {
  own_table().initialize({.scale = deviation, .shift = mean});
  owned_->accept_writes();
}

void HashEmbeddingBase::initialize_uniform(double low, double high) {
  own_table().initialize({.uniform = true, .scale = high - low, .shift = low});
  owned_->accept_writes();
}

void HashEmbeddingBase::share_table(const HashEmbeddingBase& other) {
  if (owned_ != other.owned_) {
    parameters_.clear();  // LibTorch would list the weight twice, and so step it twice
    owned_ = other.owned_;
    weight = owned_->weight;
  }
}

HashTensor HashEmbeddingBase::table() const {
  const auto held = own_table().read_guard();
  return {keys(), weight.detach().clone()};
}

std::map<std::string, int64_t> HashEmbeddingBase::stats() const {
  std::map<std::string, int64_t> stats = own_table().stats();
  stats["nbytes"] += static_cast<int64_t>(weight.nbytes());
  return stats;
}

void HashEmbeddingBase::assign(const Keys& keys, const at::Tensor& rows) {
  embedding::Entries entries =
      embedding::fields_of(keys, keys.text ? hash::kStrKind : hash::kNumberKind);
  entries["weight"] = rows;
  own_table().load(entries);
}

void HashEmbeddingBase::to(at::Device device, at::ScalarType dtype, bool non_blocking) {
  own_table().replace_rows([&] { Module::to(device, dtype, non_blocking); });
}

void HashEmbeddingBase::to(at::Device device, bool non_blocking) {
  own_table().replace_rows([&] { Module::to(device, non_blocking); });
}

void HashEmbeddingBase::save(torch::serialize::OutputArchive& archive) const {
  for (const auto& [name, entry] : own_table().save()) {
    archive.write(name, entry, /*is_buffer=*/true);
  }
}

void HashEmbeddingBase::load(torch::serialize::InputArchive& archive) {
  embedding::Entries entries;
  for (const std::string& name : archive.keys()) {
    if (at::Tensor entry; archive.try_read(name, entry, /*is_buffer=*/true)) {
      entries[name] = entry;
    }
  }
  own_table().load(entries);
}

at::Tensor HashEmbeddingBase::look_up(const Keys& ids, const embedding::BagInput* bags) {
  return embedding::look_up({&own_table(), weight, own_table().column_of(ids),
                             bags != nullptr ? std::optional(*bags) : std::nullopt, mode()})
      .result;
}

at::Tensor HashEmbeddingImpl::forward(const Keys& ids) {
  return look_up(ids, nullptr);
}

at::Tensor HashEmbeddingBagImpl::forward(const Keys& ids, const std::optional<at::Tensor>& offsets,
                                         const std::optional<at::Tensor>& per_sample_weights) {
  const embedding::BagInput bags{.offsets = offsets,
                                 .include_last_offset = include_last_offset_,
                                 .weights = per_sample_weights,
                                 .mean = mode_ == BagMode::kMean};
  return look_up(ids, &bags);
}

}  // namespace pinion::nn
