// PyTorch's shape function is a large part of a small call's cost. For a simple call (elementwise,
// on contiguous tensors of one shape), its outcome depends only on dtypes and non-tensor arguments.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

#include <array>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>

#include "ops/aten/driver/shapes.h"

namespace pinion {

// Caches the result dtypes of the last few simple calls that one form of an operator accepted.
class ShapeCache {
 public:
  struct Call {
    c10::SmallVector<uint64_t, 12> signature;
    const at::Tensor* shape;
  };

  // Returns nothing unless the call is simple.
  static std::optional<Call> simple_call(Values inputs);

  // Empty if no such call is cached.
  ResultShapes shapes_of(const Call& call);
  void add(const Call& call, at::ScalarType result);

 private:
  struct Entry {
    decltype(Call::signature) signature;
    at::ScalarType result;
  };

  std::mutex mutex_;  // guards the rest
  std::array<Entry, 8> latest_{};
  size_t added_ = 0;
};

}  // namespace pinion
