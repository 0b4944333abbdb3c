#include <ATen/ops/empty.h>
#include <pinion/nn.h>

#include "ops/embedding/core.h"
#include "ops/embedding/links.h"

namespace pinion::nn {
namespace {

using embedding::Links;
using embedding::RowState;

std::vector<embedding::Follower> followers_of(const at::Tensor& weight, int64_t /*rows*/,
                                              bool /*reassigns*/) {
  std::vector<embedding::Follower> followers{{.tensor = weight, .fill = 0, .room = {}}};
  for (const auto& state : Links<RowState>::of(weight)) {
    state->loaded = false;
    for (const at::Tensor& tensor : state->tensors) {
      if (tensor.size(0) == weight.size(0)) {  // or else the next step reports it
        followers.push_back({.tensor = tensor, .fill = state->fill, .room = {}});
      }
    }
  }
  return followers;
}

void follow_loaded_ids(const at::Tensor& weight, const at::Tensor& old_rows, int64_t old_count) {
  for (const auto& state : Links<RowState>::of(weight)) {
    for (at::Tensor& tensor : state->tensors) {
      if (tensor.size(0) == old_count && !(state->loaded && old_count == weight.size(0))) {
        tensor = embedding::reordered(tensor, old_rows, state->fill);
      }
    }
  }
}

}  // namespace

HashEmbeddingBase::HashEmbeddingBase(const HashEmbeddingOptions& options)
    : sparse_(options.sparse()),
      core_(embedding::Core::create(
          {.width = options.embedding_dim(),
           .seed = options.seed(),
           .init_std = options.init_std(),
           .min_count = options.min_count(),
           .max_rows = options.max_rows()},
          at::kCPU, {.prepare = followers_of, .reloaded = follow_loaded_ids}, std::nullopt)) {
  weight = register_parameter("weight", at::empty({0, options.embedding_dim()}));
  Links<embedding::Core>::add(weight, core_);
}

HashEmbeddingBase::~HashEmbeddingBase() = default;

Keys HashEmbeddingBase::keys() const {
  const Keys keys = core_->keys().first;
  return keys.text ? keys : keys.to(weight.device());
}

at::Tensor HashEmbeddingBase::erase(const Keys& ids) {
  return core_->erase(weight, core_->column_of(ids));
}

HashTensor HashEmbeddingBase::table() const {
  const auto held = core_->read_guard();
  return {keys(), weight.detach().clone()};
}

std::map<std::string, int64_t> HashEmbeddingBase::stats() const {
  return core_->stats(weight);
}

void HashEmbeddingBase::assign(const Keys& keys, const at::Tensor& rows) {
  core_->load(weight,
              embedding::entries_of(rows, keys, keys.text ? hash::kStrKind : hash::kNumberKind));
}

void HashEmbeddingBase::to(at::Device device, at::ScalarType dtype, bool non_blocking) {
  Module::to(device, dtype, non_blocking);
  core_->move_to(weight.device());
}

void HashEmbeddingBase::to(at::Device device, bool non_blocking) {
  Module::to(device, non_blocking);
  core_->move_to(weight.device());
}

void HashEmbeddingBase::save(torch::serialize::OutputArchive& archive) const {
  for (const auto& [name, entry] : core_->save(weight, false)) {
    archive.write(name, entry, /*is_buffer=*/true);
  }
}

void HashEmbeddingBase::load(torch::serialize::InputArchive& archive) {
  embedding::Entries entries;
  for (const char* name : embedding::kEntryNames) {
    archive.read(name, entries.emplace_back(name, at::Tensor()).second, /*is_buffer=*/true);
  }
  core_->load(weight, entries);
}

at::Tensor HashEmbeddingBase::look_up(const Keys& ids, const embedding::BagInput* bags) {
  return core_
      ->forward(weight, core_->column_of(ids),
                bags != nullptr ? std::optional(*bags) : std::nullopt,
                {.training = is_training(), .growing = growing, .sparse = sparse_})
      .first;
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
