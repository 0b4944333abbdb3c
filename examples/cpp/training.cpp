// Trains an embedding on raw ids in a LibTorch loop.
#include <ATen/ops/tensor.h>
#include <pinion/nn.h>
#include <pinion/optim.h>

#include <exception>
#include <iostream>

int main() try {
  pinion::nn::HashEmbedding users(pinion::nn::HashEmbeddingOptions(8).sparse(true).seed(0));
  pinion::optim::Adagrad optimizer(users->parameters(), 0.5);

  const at::Tensor ids = at::tensor({35, 1155073, 35});
  for (int step = 0; step < 100; ++step) {
    optimizer.zero_grad();
    users(ids).sub(1).square().mean().backward();
    optimizer.step();
  }
  std::cout << users->weight.size(0) << " rows with mean "
            << users->weight.mean().round().item<int>() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
