// Runs a model that AOTInductor has compiled. It takes a vector of users and one of items.
#include <ATen/core/Formatting.h>
#include <ATen/ops/tensor.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>

int main(int count, char** arguments) {
  torch::inductor::AOTIModelPackageLoader model(count > 1 ? arguments[1] : "model.pt2");
  const at::Tensor users = at::tensor({7, 5, 99}, at::kLong);
  const at::Tensor items = at::tensor({1, 2, 1}, at::kLong);
  std::cout << model.run({users, items})[0] << '\n';
}
