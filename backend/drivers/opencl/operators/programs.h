// The operators' kernels are all in two programs, one for floats and one for int64 and bool. What
// a kernel computes is an argument, because a program for each operator would take far longer to
// build than a small model takes to train.
#pragma once

#include <pinion/driver.h>

#include <string_view>

#include "../kernel.h"
#include "call.h"

namespace pinion::drivers::opencl::operators {

Program& real_program();
Program& integer_program();

// A kernel that is used in both programs.
class TypedKernel {
 public:
  explicit TypedKernel(std::string_view name)
      : real_(real_program().kernel(name)), integer_(integer_program().kernel(name)) {}

  Kernel& operator[](PinionType type) const { return is_real(type) ? real_ : integer_; }

 private:
  Kernel& real_;
  Kernel& integer_;
};

}  // namespace pinion::drivers::opencl::operators
