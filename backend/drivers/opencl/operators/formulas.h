// What the elementwise kernel can compute. To add an elementwise operator, add a row.
#pragma once

#include <cstdint>

#include "call.h"

namespace pinion::drivers::opencl::operators {

// An expression is OpenCL C, on vectors. In it a, b, c and d are the arguments in the schema's
// order, and d is never a tensor. An argument that is a text is 0 for "none", and 1 for "tanh". `i`
// is the element's position, and `count` the number of elements. elementwise.cl has the other
// names.
struct Formula {
  const char* name;
  uint32_t types;
  const char* expression;
};

inline constexpr Formula kFormulas[] = {
    {"aten::add.Tensor", kAll, "a + c * b"},
    {"aten::sub.Tensor", kNumbers, "a - c * b"},
    {"aten::mul.Tensor", kAll, "a * b"},
    {"aten::div.Tensor", kReal, "a / b"},
    {"aten::neg", kNumbers, "-a"},
    {"aten::abs", kNumbers, "MAGNITUDE(a)"},
    {"aten::sqrt", kReal, "sqrt(a)"},
    {"aten::rsqrt", kReal, "1 / sqrt(a)"},
    {"aten::exp", kReal, "exp(a)"},
    {"aten::expm1", kReal, "expm1(a)"},
    {"aten::log", kReal, "log(a)"},
    {"aten::log1p", kReal, "log1p(a)"},
    {"aten::sin", kReal, "sin(a)"},
    {"aten::cos", kReal, "cos(a)"},
    {"aten::asinh", kReal, "asinh(a)"},
    {"aten::erf", kReal, "erf(a)"},
    {"aten::floor", kReal, "floor(a)"},
    {"aten::ceil", kReal, "ceil(a)"},
    {"aten::sgn", kNumbers, "a > 0 ? ZERO + 1 : (a < 0 ? ZERO - 1 : ZERO)"},
    {"aten::sign", kNumbers, "a > 0 ? ZERO + 1 : (a < 0 ? ZERO - 1 : ZERO)"},
    {"aten::pow.Tensor_Scalar", kReal, "power(a, b.x)"},
    {"aten::addcmul", kReal, "a + d * b * c"},
    {"aten::addcdiv", kReal, "a + d * b / c"},
    {"aten::lerp.Scalar", kReal, "fabs(c.x) < 0.5F ? a + c * (b - a) : b - (b - a) * (1 - c)"},

    {"aten::maximum", kAll, "larger(a, b)"},
    {"aten::minimum", kAll, "smaller(a, b)"},
    {"aten::clamp_min", kNumbers, "larger(a, b)"},
    {"aten::clamp_max", kNumbers, "smaller(a, b)"},
    {"aten::clamp", kNumbers, "has_c ? smaller(has_b ? larger(a, b) : a, c) : larger(a, b)"},
    {"aten::where.self", kAll, "a != 0 ? b : c"},
    {"aten::masked_fill.Scalar", kAll, "b != 0 ? c : a"},

    {"aten::relu", kNumbers, "larger(a, ZERO)"},
    {"aten::threshold_backward", kReal, "b <= c ? ZERO : a"},
    {"aten::leaky_relu", kReal, "a > 0 ? a : a * b"},
    {"aten::leaky_relu_backward", kReal, "b > 0 ? a : a * c"},
    {"aten::sigmoid", kReal, "1 / (1 + exp(-a))"},
    {"aten::sigmoid_backward", kReal, "a * (1 - b) * b"},
    // PoCL's never reaches 1, which would leave a slope that large inputs multiply.
    {"aten::tanh", kReal, "fabs(a) > 9 ? sign(a) : tanh(a)"},
    {"aten::tanh_backward", kReal, "a * (1 - b * b)"},
    {"aten::gelu", kReal, "a * normal_cdf(a, b.x != 0)"},
    {"aten::gelu_backward", kReal, "a * gelu_slope(b, c.x != 0)"},
    {"aten::native_dropout_backward", kReal, "a * b * c"},
    {"aten::mse_loss_backward", kReal, "2 / (d.x == 1 ? count : 1) * (b - c) * a"},

    {"aten::eq.Tensor", kAll, "a == b"},
    {"aten::eq.Scalar", kAll, "a == b"},
    {"aten::ne.Tensor", kAll, "a != b"},
    {"aten::ne.Scalar", kAll, "a != b"},
    {"aten::lt.Tensor", kAll, "a < b"},
    {"aten::lt.Scalar", kAll, "a < b"},
    {"aten::le.Tensor", kAll, "a <= b"},
    {"aten::le.Scalar", kAll, "a <= b"},
    {"aten::gt.Tensor", kAll, "a > b"},
    {"aten::gt.Scalar", kAll, "a > b"},
    {"aten::ge.Tensor", kAll, "a >= b"},
    {"aten::ge.Scalar", kAll, "a >= b"},
    {"aten::isnan", kAll, "a != a"},
    {"aten::logical_not", kAll, "a == 0"},
    {"aten::logical_and", kAll, "a != 0 && b != 0"},
    {"aten::logical_or", kAll, "a != 0 || b != 0"},
    {"aten::bitwise_not", kLong | kBool, "gives_bool ? 1 - a : ~a"},
    {"aten::bitwise_and.Tensor", kLong | kBool, "a & b"},
    {"aten::bitwise_or.Tensor", kLong | kBool, "a | b"},

    // These are steps of other operators.
    {"copy", kAll, "a"},
    {"integer_range", kLong, "a + b * i"},
    {"real_range", kReal, "fma(b, i, a) + fma(d, i, c)"},
    {"squared_difference", kReal, "(a - b) * (a - b)"},
    {"exp_of_difference", kReal, "exp(a - b)"},
    {"log_softmax", kReal, "a - b - log(c)"},
    {"softmax_gradient", kReal, "b * (a - c)"},
    {"log_softmax_gradient", kReal, "a - exp(b) * c"},
    {"is_out_of_range", kLong, "(a < b || a >= c) && a != d"},
    {"add_offset", kLong, "a + (b < 0 ? b + c : b) * d"},
};

}  // namespace pinion::drivers::opencl::operators
