#include "elementwise.h"

#include "programs.h"
#include "tensors.h"

namespace pinion::drivers::opencl::operators {
namespace {

// These are as in elementwise.cl. One struct holds all but the buffers, as each argument of a
// kernel adds to the cost of its launch.
constexpr uint64_t kCpuWidth = 16;
constexpr uint64_t kGpuWidth = 4;
constexpr PinionType kAbsent = -1;
constexpr PinionType kNumber = 0;

struct Operand {
  uint64_t offset = 0;  // in bytes
  int64_t integer = 0;
  float real = 0;
  PinionType type = kAbsent;
};

struct Job {
  Walk walk;
  std::array<Operand, 5> operands;  // the result, then a, b, c and d
  uint64_t formula;
  uint64_t vectors;
};

void listed_formula(const Call& call) {
  launch_formula(call.queue, *static_cast<const Formula*>(call.given.data), call.given.results[0],
                 {call.given.arguments, call.given.argument_count});
}

// The CPU computes in double, so start and step are each passed with their float rounding error.
void arange(const Call& call) {
  const auto lost = [&](size_t i) { return call[i].real - static_cast<float>(call[i].real); };
  if (is_real(call.given.type)) {
    compute(call, "real_range", call.result(), call[0], call[2], lost(0), lost(2));
  } else {
    compute(call, "integer_range", call.result(), call[0], call[2]);
  }
}

// GradScaler inverts its scale in float64.
void reciprocal(const Call& call) {
  static Kernel& kernel = real_program().kernel("reciprocal_of_doubles");
  const PinionTensor result = call.result();
  if (result.type != PINION_TYPE_FLOAT64) {
    compute(call, "aten::div.Tensor", result, 1, call[0]);
  } else if (call.queue.device.has_doubles) {
    kernel.launch(call.queue, items(result.count), result.address, call.input(0),
                  walk_over(result, {&result, call[0].tensor}));
  } else {
    decline("the device has no doubles");
  }
}

// Adds each even element to the next, scans the odd ones, and then adds each of those to the next.
void scan(const Call& call, const PinionTensor& values, uint64_t dim) {
  const uint64_t size = values.sizes[dim];
  const auto alternate = [&](uint64_t start, uint64_t count) {
    PinionTensor part = narrowed(values, dim, start, count);
    part.strides[dim] *= 2;
    return part;
  };
  const auto add_to_next = [&](uint64_t start, uint64_t count) {
    const PinionTensor next = alternate(start + 1, count);
    compute(call, "aten::add.Tensor", next, next, alternate(start, count), 1);
  };
  if (size > 1) {
    add_to_next(0, size / 2);
    scan(call, alternate(1, size / 2), dim);
  }
  if (size > 2) {
    add_to_next(1, (size - 1) / 2);
  }
}

void cumsum(const Call& call) {
  compute(call, "copy", call.result(), call[0]);
  scan(call, call.result(), call[1].integer);
}

void cat(const Call& call) {
  const auto dim = static_cast<uint64_t>(call[1].integer);
  uint64_t start = 0;
  for (const PinionValue& part : std::span(call[0].items, call[0].count)) {
    compute(call, "copy", narrowed(call.result(), dim, start, part.tensor->sizes[dim]), part);
    start += part.tensor->sizes[dim];
  }
}

}  // namespace

void launch_formula(const Queue& queue, const Formula& formula, const PinionTensor& result,
                    std::span<const PinionValue> arguments) {
  static const TypedKernel kKernel("elementwise");
  std::array<const PinionTensor*, 4> tensors{&result};
  std::array<Operand, 5> operands;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const PinionValue& value = arguments[i];
    if (value.kind == PINION_VALUE_TENSOR) {
      tensors.at(i + 1) = value.tensor;
    } else if (value.kind == PINION_VALUE_TEXT) {
      const std::string_view text = value.text;
      if (text != "none" && text != "tanh") {
        decline("the CPU raises the error for an unknown approximation");
      }
      operands.at(i + 1) = {.real = text == "tanh" ? 1.0F : 0.0F, .type = kNumber};
    } else if (value.kind != PINION_VALUE_NONE) {
      operands.at(i + 1) = {
          .integer = value.integer, .real = static_cast<float>(value.real), .type = kNumber};
    }
  }

  std::array<cl_mem, 4> buffers{};
  PinionType type = PINION_TYPE_INT64;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (const PinionTensor* tensor = tensors[i]; tensor != nullptr) {
      const Location location = i == 0 ? locate(tensor->address) : for_reading(tensor->address);
      buffers[i] = location.buffer;
      operands[i] = {.offset = location.offset, .type = tensor->type};
      type = is_real(tensor->type) ? tensor->type : type;
    }
  }

  Job job{walk_over(result, tensors), operands, static_cast<uint64_t>(&formula - kFormulas), 0};
  const uint64_t width = queue.device.is_cpu ? kCpuWidth : kGpuWidth;
  job.vectors = job.walk.rows() * ((job.walk.dimensions[0].size + width - 1) / width);
  const auto buffer = [&](size_t i) {
    return Kernel::Argument{static_cast<const void*>(&buffers[i]), sizeof(cl_mem)};
  };
  kKernel[type].enqueue(queue, items(job.vectors),
                        {{buffer(0), buffer(1), buffer(2), buffer(3), {&job, sizeof(job)}}});
}

void add_elementwise(Operators& operators) {
  for (const Formula& formula : kFormulas) {
    if (std::string_view(formula.name).starts_with("aten::")) {
      operators.push_back({.name = formula.name,
                           .types = formula.types,
                           .flags = PINION_OPERATOR_STRIDED | PINION_OPERATOR_NUMBERS,
                           .kernel = run<listed_formula>,
                           .data = &formula});
    }
  }
  operators.push_back(entry<arange>("aten::arange.start_out", kNumbers));
  operators.push_back(
      entry<reciprocal>("aten::reciprocal", kReal | PINION_TYPE_BIT(PINION_TYPE_FLOAT64)));
  operators.push_back(entry<cumsum>("aten::cumsum", kFloat | kLong));
  operators.push_back(entry<cat>("aten::cat", kAll));
}

}  // namespace pinion::drivers::opencl::operators
