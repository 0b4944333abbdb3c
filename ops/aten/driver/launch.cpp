#include "ops/aten/driver/launch.h"

#include <ATen/Context.h>
#include <ATen/record_function.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <array>
#include <memory>
#include <numeric>
#include <vector>

#include "backend/torch/device_allocator.h"
#include "backend/torch/generator.h"
#include "backend/torch/guard.h"
#include "backend/torch/pool_adapter.h"
#include "ops/aten/driver/guards.h"
#include "ops/aten/driver_type.h"
#include "ops/aten/parts/parts.h"

namespace pinion {
namespace {

// Gives an operand the sizes of the result.
void broadcast(PinionTensor& operand, const PinionTensor& result) {
  const uint32_t added = result.rank - operand.rank;
  for (uint32_t dim = result.rank; dim-- > 0;) {
    const bool own = dim >= added && operand.sizes[dim - added] > 1;
    operand.strides[dim] = own ? operand.strides[dim - added] : 0;
    operand.sizes[dim] = result.sizes[dim];
  }
  operand.rank = result.rank;
  operand.count = result.count;
}

// Sorts the dimensions by the strides of the result, tensors[0], and merges neighbouring dimensions
// that are contiguous in every tensor.
void merge_dimensions(std::span<PinionTensor> tensors) {
  const PinionTensor result = tensors[0];
  c10::SmallVector<uint32_t, PINION_MAX_RANK> order;
  for (uint32_t dim = 0; dim < result.rank; ++dim) {
    if (result.sizes[dim] > 1) {
      order.push_back(dim);
    }
  }
  std::ranges::sort(order, std::greater(), [&](uint32_t dim) { return result.strides[dim]; });
  std::array<bool, PINION_MAX_RANK> continues{};
  for (size_t i = 1; i < order.size(); ++i) {
    continues[i] = std::ranges::all_of(tensors, [&](const PinionTensor& tensor) {
      return tensor.strides[order[i - 1]] == tensor.strides[order[i]] * result.sizes[order[i]];
    });
  }
  for (PinionTensor& tensor : tensors) {
    const auto strides = std::to_array(tensor.strides);
    tensor.rank = 1;
    tensor.sizes[0] = tensor.strides[0] = 1;
    for (size_t i = 0; i < order.size(); ++i) {
      if (i > 0 && !continues[i]) {
        tensor.sizes[tensor.rank++] = 1;
      }
      tensor.sizes[tensor.rank - 1] *= result.sizes[order[i]];
      tensor.strides[tensor.rank - 1] = strides[order[i]];
    }
  }
}

// A PinionCall, with all that it points to.
class Description : public PinionCall {
 public:
  Description(const OverloadGroup& group, c10::Device device, at::ScalarType working_type,
              Values given, std::span<const at::Tensor> outputs)
      : PinionCall{}, device_(device) {
    size_t capacity = given.size();  // reallocation would invalidate pointers to elements
    for (const c10::IValue& value : given) {
      capacity += value.isList() ? value.toListRef().size() : 0;
    }
    if (kernels_are_guarded()) {
      guards_ = std::make_unique<Guards>(device, given, outputs);
    }
    values_.reserve(capacity);
    tensors_.reserve(outputs.size() + capacity);
    for (const at::Tensor& output : outputs) {
      output.defined() ? describe(output, output.mutable_data_ptr()) : &tensors_.emplace_back();
    }
    struct_size = sizeof(PinionCall);
    data = group.entry.data;
    flags = at::globalContext().deterministicAlgorithms() ? PINION_CALL_DETERMINISTIC : 0;
    type = driver_type(working_type).value_or(PINION_TYPE_BYTES);
    arguments = describe(given);
    argument_count = given.size();
    results = tensors_.data();
    result_count = outputs.size();
    scratch = allocate_scratch;
    if (group.elementwise()) {
      for (PinionTensor& operand : std::span(tensors_).subspan(1)) {
        broadcast(operand, tensors_[0]);
      }
      merge_dimensions(tensors_);
    }
  }

  void finish(const OverloadGroup& group, const Stream& stream, bool handled) const {
    if (borrows_) {
      stream.synchronize();
    }
    if (guards_) {
      guards_->finish(group.name, handled);
    }
  }

 private:
  static void* allocate_scratch(const PinionCall* call, size_t bytes) noexcept {
    const auto& self = *static_cast<const Description*>(call);
    try {
      return self.scratch_.emplace_back(allocate_on(self.device_, std::max<size_t>(bytes, 1)))
          .get();
    } catch (const std::exception&) {
      return nullptr;
    }
  }

  const PinionTensor* describe(const at::Tensor& tensor, const void* address) {
    PinionTensor& described = tensors_.emplace_back();
    described.address = guards_ ? guards_->address_of(tensor) : const_cast<void*>(address);
    described.type = driver_type(tensor.scalar_type()).value_or(PINION_TYPE_BYTES);
    described.rank = static_cast<uint32_t>(tensor.dim());
    described.count = tensor.numel();
    std::ranges::copy(tensor.sizes(), described.sizes);
    std::ranges::copy(tensor.strides(), described.strides);
    borrows_ |= !is_device_memory(tensor.storage().data_ptr());
    return &described;
  }

  const PinionValue* describe(Values given) {
    const size_t first = values_.size();
    values_.resize(first + given.size());
    for (size_t i = 0; i < given.size(); ++i) {
      const c10::IValue& value = given[i];
      PinionValue& described = values_[first + i];
      if (value.isTensor()) {
        described.kind = PINION_VALUE_TENSOR;
        described.tensor = describe(value.toTensor(), value.toTensor().const_data_ptr());
      } else if (value.isInt() || value.isBool()) {
        described.kind = PINION_VALUE_INTEGER;
        described.integer = value.isInt() ? value.toInt() : int64_t{value.toBool()};
        described.real = static_cast<double>(described.integer);
      } else if (value.isDouble()) {
        described.kind = PINION_VALUE_REAL;
        described.real = value.toDouble();
      } else if (value.isString()) {
        described.kind = PINION_VALUE_TEXT;
        described.text = value.toStringRef().c_str();
      } else if (value.isList()) {
        described.kind = PINION_VALUE_LIST;
        described.count = value.toListRef().size();
        described.items = describe({value.toListRef().data(), described.count});
      }
    }
    return values_.data() + first;
  }

  c10::Device device_;
  c10::SmallVector<PinionValue, 8> values_;
  c10::SmallVector<PinionTensor, 10> tensors_;  // the results first
  mutable std::vector<c10::DataPtr> scratch_;   // the pool reuses it in stream order
  std::unique_ptr<Guards> guards_;
  // Whether a tensor's memory is another library's, which may free it while the kernel runs.
  bool borrows_ = false;
};

}  // namespace

bool launch_kernel(const OverloadGroup& group, c10::Device device, at::ScalarType type,
                   Values arguments, std::span<const at::Tensor> results,
                   const at::Generator& generator) {
  RECORD_FUNCTION(group.label.c_str(), c10::ArrayRef<const c10::IValue>());
  Description call(group, device, type, arguments, results);
  if (generator.defined()) {
    std::tie(call.seed, call.offset) = take_positions(generator, call.results[0].count);
  }
  const Stream& stream = current_stream(device);
  try {
    const bool handled = translating_out_of_memory(
        [&] { return stream.offer(group.name.c_str(), group.entry.kernel, &call); });
    call.finish(group, stream, handled);
    return handled;
  } catch (const c10::OutOfMemoryError&) {  // a call whose part needs too much is staged
    throw;
  } catch (const std::exception&) {
    note_failed_part();
    throw;
  }
}

}  // namespace pinion
