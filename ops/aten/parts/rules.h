// Pinion's own ways to make an operator of others, where PyTorch has none that suits a device.
#pragma once

#include <string_view>

#include "ops/aten/driver/shapes.h"

namespace pinion {

// The operator's shape rule, if it has one, has accepted the call and given `shapes`. A rule
// returns no results to leave the call to the CPU, and one undefined result for an operator that
// has none.
using Rule = Results (*)(Values arguments, const ResultShapes& shapes);

// Null if there is none. The name is that of the plain form, unless the rule itself works in place.
Rule rule_for(std::string_view name);

// PyTorch has this operator only for GPUs, but needs it once the device has the forward pass.
void register_rms_norm_gradient();

namespace rules {

// A rule whose temporaries would be far larger than its arguments works in blocks of about so many
// elements.
inline constexpr int64_t kMaxTemporary = uint64_t{1} << 23U;

// In the dtype that arithmetic on it uses.
at::Tensor widened(const at::Tensor& tensor);

Results attention(Values arguments, const ResultShapes& shapes);
Results attention_backward(Values arguments, const ResultShapes& shapes);

Results convolution(Values arguments, const ResultShapes& shapes);
Results convolution_backward(Values arguments, const ResultShapes& shapes);
Results im2col(Values arguments, const ResultShapes& shapes);
Results col2im(Values arguments, const ResultShapes& shapes);

Results adam(Values arguments, const ResultShapes& shapes);
Results adamw(Values arguments, const ResultShapes& shapes);
Results unscale(Values arguments, const ResultShapes& shapes);
Results update_scale(Values arguments, const ResultShapes& shapes);

}  // namespace rules
}  // namespace pinion
