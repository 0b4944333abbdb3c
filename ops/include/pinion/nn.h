// Embeddings on raw ids, as LibTorch modules. They follow the rules of torch_pinion.nn.
#pragma once

#include <pinion/export.h>
#include <pinion/hash_tensor.h>
#include <pinion/keys.h>
#include <torch/arg.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

namespace pinion {

namespace embedding {
class Core;
struct BagInput;
}  // namespace embedding

namespace nn {

struct HashEmbeddingOptions {
  // NOLINTNEXTLINE(misc-explicit-constructor): so that HashEmbedding(64) works, as in torch::nn.
  HashEmbeddingOptions(int64_t embedding_dim) : embedding_dim_(embedding_dim) {}

  TORCH_ARG(int64_t, embedding_dim);
  TORCH_ARG(bool, sparse) = false;
  TORCH_ARG(std::optional<int64_t>, seed);
  TORCH_ARG(double, init_std) = 1;
  TORCH_ARG(int64_t, min_count) = 1;
  TORCH_ARG(std::optional<int64_t>, max_rows);
};

// The base of HashEmbedding and HashEmbeddingBag. As rows are added, moved or removed, the per-row
// state of pinion::optim's optimizers is updated to match, but that of torch::optim's is not.
class PINION_API HashEmbeddingBase : public torch::nn::Module {
 public:
  ~HashEmbeddingBase() override;

  // A copy, in row order. Strings are on the CPU.
  [[nodiscard]] Keys keys() const;
  // Returns a mask of the ids that had a row. The last rows move into the gaps.
  at::Tensor erase(const Keys& ids);
  // A copy of the ids and their rows.
  [[nodiscard]] HashTensor table() const;
  // rows, nbytes, lookups, misses, admitted and evicted.
  [[nodiscard]] std::map<std::string, int64_t> stats() const;
  // Replaces the ids and their rows by a copy of these.
  void assign(const Keys& keys, const at::Tensor& rows);

  void to(at::Device device, at::ScalarType dtype, bool non_blocking = false) override;
  void to(at::Device device, bool non_blocking = false) override;
  using torch::nn::Module::to;
  // The archive has Python's state_dict entries, including the seed, counts and last-access steps.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

  at::Tensor weight;
  // If false, training updates the known ids, but neither admits nor counts new ones.
  bool growing = true;

 protected:
  explicit HashEmbeddingBase(const HashEmbeddingOptions& options);

  at::Tensor look_up(const Keys& ids, const embedding::BagInput* bags);

 private:
  bool sparse_;
  std::shared_ptr<embedding::Core> core_;
};

class PINION_API HashEmbeddingImpl : public HashEmbeddingBase {
 public:
  explicit HashEmbeddingImpl(const HashEmbeddingOptions& options) : HashEmbeddingBase(options) {}

  // A row for each id, in the ids' shape.
  at::Tensor forward(const Keys& ids);
};

enum class BagMode : uint8_t { kSum, kMean };

class PINION_API HashEmbeddingBagImpl : public HashEmbeddingBase {
 public:
  explicit HashEmbeddingBagImpl(const HashEmbeddingOptions& options, BagMode mode = BagMode::kMean,
                                bool include_last_offset = false)
      : HashEmbeddingBase(options), mode_(mode), include_last_offset_(include_last_offset) {}

  // A row for each bag. The ids are a vector with offsets, or a matrix without.
  at::Tensor forward(const Keys& ids, const std::optional<at::Tensor>& offsets = std::nullopt,
                     const std::optional<at::Tensor>& per_sample_weights = std::nullopt);

 private:
  BagMode mode_;
  bool include_last_offset_;
};

TORCH_MODULE(HashEmbedding);
TORCH_MODULE(HashEmbeddingBag);

}  // namespace nn
}  // namespace pinion
