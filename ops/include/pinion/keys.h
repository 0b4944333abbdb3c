// Keys or queries in any shape: numbers, or strings of bytes.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/export.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace pinion {

struct PINION_API Keys {
  // Numbers, or strings if `text` is given.
  // NOLINTNEXTLINE(misc-explicit-constructor): a tensor serves wherever keys are asked for.
  Keys(at::Tensor items, std::optional<at::Tensor> text = std::nullopt);
  explicit Keys(std::span<const std::string_view> strings);

  [[nodiscard]] int64_t count() const { return items.numel(); }
  // The keys at these flat positions, as a vector. Strings must be on the CPU.
  [[nodiscard]] Keys take(const at::Tensor& positions) const;
  [[nodiscard]] Keys to(at::Device device) const;
  // One key by its flat position, for messages.
  [[nodiscard]] std::string describe(int64_t position) const;

  // The numbers; or, as int64, where each string ends in `text`. A string starts where the one
  // before it, in row-major order, ends.
  at::Tensor items;
  std::optional<at::Tensor> text;  // uint8
};

}  // namespace pinion
