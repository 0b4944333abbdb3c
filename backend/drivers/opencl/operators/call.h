// An operator's arguments, and its entry in the driver's operator list.
#pragma once

#include <pinion/operator_extension.h>

#include <cstdint>
#include <vector>

#include "../buffers.h"
#include "../streams.h"

namespace pinion::drivers::opencl::operators {

inline constexpr uint32_t kFloat = PINION_TYPE_BIT(PINION_TYPE_FLOAT32);
inline constexpr uint32_t kLong = PINION_TYPE_BIT(PINION_TYPE_INT64);
inline constexpr uint32_t kBool = PINION_TYPE_BIT(PINION_TYPE_BOOL);
// A kernel that lists only kFloat serves these too, as Pinion then converts its tensors.
inline constexpr uint32_t kHalves =
    PINION_TYPE_BIT(PINION_TYPE_FLOAT16) | PINION_TYPE_BIT(PINION_TYPE_BFLOAT16);
inline constexpr uint32_t kReal = kFloat | kHalves;
inline constexpr uint32_t kNumbers = kReal | kLong;
inline constexpr uint32_t kAll = kNumbers | kBool;

inline bool is_real(PinionType type) {
  return (PINION_TYPE_BIT(type) & kReal) != 0;
}

struct Call {
  const Queue& queue;
  const PinionCall& given;

  [[nodiscard]] const PinionValue& operator[](size_t i) const { return given.arguments[i]; }

  // tensor() and result() have rank 1 or more, and size 1 in the dimensions past their rank.
  [[nodiscard]] PinionTensor tensor(size_t i) const;
  [[nodiscard]] PinionTensor result(size_t i = 0) const;

  // Where a tensor argument is, for a kernel that only reads it.
  [[nodiscard]] Location input(size_t i) const { return for_reading((*this)[i].tensor->address); }

  // Both are uninitialised, and last for this call's work. The tensor is contiguous.
  [[nodiscard]] void* scratch(uint64_t bytes) const;
  [[nodiscard]] PinionTensor temporary(PinionType type, PinionTensor shape) const;
};

// Leaves the call to the CPU. No result may have been written to.
[[noreturn]] void decline(const char* reason);

using Operators = std::vector<PinionOperator>;

template <void (*kBody)(const Call&)>
PinionStatus run(int32_t device, PinionStream* stream, const PinionCall* call) {
  return on_stream(device, stream, [&](const Queue& queue) { kBody({queue, *call}); });
}

template <void (*kBody)(const Call&)>
PinionOperator entry(const char* name, uint32_t types, uint32_t flags = PINION_OPERATOR_STRIDED) {
  return {.name = name, .types = types, .flags = flags, .kernel = run<kBody>, .data = nullptr};
}

void add_elementwise(Operators& operators);
void add_gathers(Operators& operators);
void add_losses(Operators& operators);
void add_nonzero(Operators& operators);
void add_pooling(Operators& operators);
void add_products(Operators& operators);
void add_random(Operators& operators);
void add_reductions(Operators& operators);
void add_scatters(Operators& operators);
void add_softmax(Operators& operators);

}  // namespace pinion::drivers::opencl::operators
