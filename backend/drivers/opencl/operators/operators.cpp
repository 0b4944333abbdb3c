// The operator extension.
#include "../functions.h"
#include "call.h"

namespace pinion::drivers::opencl {
namespace {

operators::Operators all_operators() {
  operators::Operators all;
  operators::add_elementwise(all);
  operators::add_reductions(all);
  operators::add_softmax(all);
  operators::add_losses(all);
  operators::add_gathers(all);
  operators::add_scatters(all);
  operators::add_nonzero(all);
  operators::add_pooling(all);
  operators::add_random(all);
  operators::add_products(all);
  return all;
}

}  // namespace

const PinionOperatorExtension& operator_extension() {
  static const auto& all = *new operators::Operators(all_operators());
  static const PinionOperatorExtension kExtension{
      .struct_size = sizeof(PinionOperatorExtension), .operators = all.data(), .count = all.size()};
  return kExtension;
}

}  // namespace pinion::drivers::opencl
