// The embeddings and optimizers of the C++ interface.
#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>
#include <gtest/gtest.h>
#include <pinion/nn.h>
#include <pinion/optim.h>
#include <torch/nn/init.h>
#include <torch/optim/adam.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/serialize.h>

#include <sstream>
#include <string_view>
#include <vector>

#include "tests/cpp/expect_error.h"

namespace pinion {
namespace {

Keys words(const std::vector<std::string_view>& strings) {
  return Keys(strings);
}

TEST(CppEmbedding, AdagradsStateFollowsEvictionAndErasure) {
  nn::HashEmbedding users(nn::HashEmbeddingOptions(1).sparse(true).init_std(0).max_rows(2));
  optim::Adagrad optimizer(users->parameters(), optim::Options(1).initial_accumulator_value(3));
  const auto step = [&](const Keys& ids) {
    optimizer.zero_grad();
    users(ids).sum().backward();
    optimizer.step();
  };
  step(words({"ann", "bo"}));  // each moves by 1 / sqrt(3 + 1)
  step(words({"bo", "cy"}));
  EXPECT_TRUE(users->erase(words({"cy", "ann"})).equal(at::tensor({1, 0}).to(at::kBool)));
  step(words({"bo", "di"}));
  const at::Tensor rows = users->table().get(words({"bo", "di"})).view(-1);
  EXPECT_TRUE(rows.allclose(
      at::tensor({-0.5 - std::sqrt(1. / 5) - std::sqrt(1. / 6), -0.5}).to(at::kFloat)));
  EXPECT_EQ(users->stats().at("evicted"), 1);
  EXPECT_TRUE(
      fails_with<c10::ValueError>("max_rows=2", [&] { return users(words({"a", "b", "c"})); }));
}

TEST(CppEmbedding, BagsPoolAssignedRows) {
  nn::HashEmbeddingBag bag(2, nn::BagMode::kMean);
  bag->assign(at::tensor({7, 9}), at::tensor({1.F, 2.F, 3.F, 4.F}).view({2, 2}));
  bag->eval();
  EXPECT_TRUE(bag(at::tensor({9, 8, 7, 8}), at::tensor({0, 3}))
                  .equal(at::tensor({2.F, 3.F, 0.F, 0.F}).view({2, 2})));
  EXPECT_TRUE(bag->keys().items.equal(at::tensor({7, 9})));
}

TEST(CppEmbedding, ABagWithPaddingSharesATableThatIsUpdatedAndFollowed) {
  nn::HashEmbedding item(1);
  nn::HashEmbeddingBag history(nn::HashEmbeddingOptions(1).padding_idx(at::tensor(0)));
  history->share_table(*item);
  item->update(at::tensor({0, 7, 9}), at::tensor({100.F, 1.F, 3.F}).view({3, 1}));
  EXPECT_EQ(history(at::tensor({7, 0, 9}).view({1, 3})).item<float>(), 2);
  EXPECT_TRUE(history->find(at::tensor({9, 0, 5})).equal(at::tensor({2, -1, -1}).to(at::kLong)));
  EXPECT_TRUE(history->parameters().empty());

  nn::HashEmbedding average(1);
  average->update(at::tensor({9, 4}), at::tensor({-3.F, -4.F}).view({2, 1}));
  average->follow(*item);
  EXPECT_TRUE(average->weight.view(-1).equal(at::tensor({100.F, 1.F, -3.F})));
  item->reset_parameters();
  EXPECT_EQ(history->keys().count(), 0);
}

TEST(CppEmbedding, LibTorchsInitializersAndOptimizersAreRefusedWhereTheyWouldGoWrong) {
  nn::HashEmbedding users(nn::HashEmbeddingOptions(50).max_rows(2));
  torch::nn::init::normal_(users->weight, 0, 0.01);
  EXPECT_TRUE(fails_with<c10::Error>("initialize_normal", [&] { return users(at::tensor({1})); }));
  users->initialize_uniform(2, 3);
  const at::Tensor rows = users(at::tensor({1, 2}));
  EXPECT_TRUE(rows.floor().eq(2).all().item<bool>());
  rows.sum().backward();
  torch::optim::Adam(users->parameters()).step();
  EXPECT_TRUE(fails_with<c10::Error>("pinion::optim", [&] { return users(at::tensor({3})); }));
  EXPECT_TRUE(users->keys().items.equal(at::tensor({1, 2}).to(at::kLong)));
}

TEST(CppEmbedding, ASavedRunGoesOnExactly) {
  struct Run {
    nn::HashEmbedding module{nn::HashEmbeddingOptions(3).sparse(true).min_count(2).max_rows(3)};
    optim::Adam optimizer{module->parameters(), 0.1};

    void train(int first, int last) {
      for (int step = first; step < last; ++step) {
        optimizer.zero_grad();
        module(at::tensor({step, step + 1, 100})).sin().sum().backward();
        optimizer.step();
      }
    }
  };
  Run first;
  Run second;
  torch::optim::StepLR scheduler(first.optimizer, 1, 0.5);
  first.train(0, 5);
  scheduler.step();
  scheduler.step();
  std::stringstream model;
  std::stringstream state;
  torch::save(first.module, model);
  torch::save(first.optimizer, state);
  torch::load(second.optimizer, state);
  torch::load(second.module, model);
  first.train(5, 9);
  second.train(5, 9);
  EXPECT_TRUE(second.module->keys().items.equal(first.module->keys().items));
  EXPECT_TRUE(second.module->weight.equal(first.module->weight));
}

}  // namespace
}  // namespace pinion
