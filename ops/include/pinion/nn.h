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
class Table;
struct BagInput;
struct Mode;
struct OwnedTable;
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
  // "lru" or "lfu".
  TORCH_ARG(std::string, eviction) = "lru";
  // One id, which is treated as a null.
  TORCH_ARG(std::optional<Keys>, padding_idx);
};

// The base of HashEmbedding and HashEmbeddingBag. The state of pinion::optim's optimizers follows
// the rows. That of torch::optim's cannot, so evicting and erasing are refused after their steps.
class PINION_API HashEmbeddingBase : public torch::nn::Module {
 public:
  ~HashEmbeddingBase() override;

  // A copy, in row order. Strings are on the CPU.
  [[nodiscard]] Keys keys() const;
  // Each id's row of `weight`, or -1.
  [[nodiscard]] at::Tensor find(const Keys& ids) const;
  // Sets these rows, and admits the new ids among them, in any mode.
  void update(const Keys& ids, const at::Tensor& rows);
  // Takes the other's ids, in its order. Keeps the rows of the ids that it had, and copies the
  // rest.
  void follow(const HashEmbeddingBase& other);
  // Forgets every id.
  void reset_parameters();
  // These set the rows that exist, and the distribution of later ones.
  void initialize_normal(double mean, double deviation);
  void initialize_uniform(double low, double high);
  // Uses the other's ids and rows from now on. Only the other lists the weight as a parameter.
  void share_table(const HashEmbeddingBase& other);
  // Returns a mask of the ids that had a row. The last rows move into the gaps.
  at::Tensor erase(const Keys& ids);
  // Erases the ids that so many last training calls did not use, and returns their number.
  int64_t expire(int64_t idle_calls);
  // A copy of the ids and their rows.
  [[nodiscard]] HashTensor table() const;
  // rows, nbytes, lookups, misses, admitted and evicted.
  [[nodiscard]] std::map<std::string, int64_t> stats() const;
  // Replaces the ids and their rows by a copy of these.
  void assign(const Keys& keys, const at::Tensor& rows);

  void to(at::Device device, at::ScalarType dtype, bool non_blocking = false) override;
  void to(at::Device device, bool non_blocking = false) override;
  using torch::nn::Module::to;
  // The archive has Python's state_dict entries.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

  at::Tensor weight;
  // If false, training updates the known ids, but neither admits nor counts new ones.
  bool growing = true;

 protected:
  explicit HashEmbeddingBase(const HashEmbeddingOptions& options);

  at::Tensor look_up(const Keys& ids, const embedding::BagInput* bags);

 private:
  [[nodiscard]] embedding::Table& own_table() const;
  [[nodiscard]] embedding::Mode mode() const;

  HashEmbeddingOptions options_;
  std::shared_ptr<embedding::OwnedTable> owned_;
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
