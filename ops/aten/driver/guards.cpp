#include "ops/aten/driver/guards.h"

#include <algorithm>
#include <atomic>

#include "backend/torch/device_allocator.h"
#include "backend/torch/guard.h"
#include "ops/aten/boxed_tensors.h"

namespace pinion {
namespace {

constexpr std::ptrdiff_t kGuardBytes = 4096;

std::atomic<bool> guarded = false;

}  // namespace

void guard_kernels() {
  guarded = true;
}

bool kernels_are_guarded() {
  return guarded.load(std::memory_order_relaxed);
}

Guards::Guards(c10::Device device, Values arguments, std::span<const at::Tensor> results)
    : device_(device) {
  const auto add_once = [&](const at::Tensor& tensor, bool is_read) {
    if (tensor.defined() && address_of(tensor) == nullptr) {
      add(tensor.storage(), is_read);
    }
    return true;
  };
  all_tensors(arguments, [&](const at::Tensor& tensor) { return add_once(tensor, true); });
  for (const at::Tensor& result : results) {
    add_once(result, result.defined() && result.nbytes() != result.storage().nbytes());
  }
}

void* Guards::address_of(const at::Tensor& tensor) const {
  const auto found = std::ranges::find_if(
      blocks_, [&](const Block& block) { return block.original.is_alias_of(tensor.storage()); });
  return found == blocks_.end() ? nullptr
                                : static_cast<uint8_t*>(found->copy.get()) + kGuardBytes +
                                      (tensor.storage_offset() * tensor.element_size());
}

// Each block has a NaN of its own, so a kernel that copies one guard to another is caught.
void Guards::add(const c10::Storage& original, bool is_read) {
  const size_t bytes = original.nbytes();
  c10::DataPtr copy = allocate_on(device_, bytes + (2 * kGuardBytes));
  std::vector<uint8_t> image(bytes + (2 * kGuardBytes), 0x7F);
  for (size_t i = 0; i < image.size(); i += 2) {
    image[i] = 0xF8 + (blocks_.size() % 8);
  }
  const Stream& stream = current_stream(device_);
  if (is_read && bytes > 0) {
    stream.copy_now(PINION_COPY_TO_HOST, &image[kGuardBytes], original.data(), bytes);
  }
  stream.copy_now(PINION_COPY_TO_DEVICE, copy.get(), image.data(), image.size());
  blocks_.push_back({.original = original, .image = std::move(image), .copy = std::move(copy)});
}

void Guards::finish(const std::string& name, bool handled) const {
  const Stream& stream = current_stream(device_);
  for (const auto& [original, image, copy] : blocks_) {
    std::vector<uint8_t> now(image.size());
    stream.copy_now(PINION_COPY_TO_HOST, now.data(), copy.get(), now.size());
    TORCH_CHECK(std::equal(now.begin(), now.begin() + kGuardBytes, image.begin()), "the kernel of ",
                name, " wrote before the start of a tensor");
    TORCH_CHECK(std::equal(now.rbegin(), now.rbegin() + kGuardBytes, image.rbegin()),
                "the kernel of ", name, " wrote past the end of a tensor");
    TORCH_CHECK(handled || now == image, "the kernel of ", name,
                " wrote to a tensor, and then declined the call");
    if (handled && original.nbytes() > 0) {
      stream.copy_now(PINION_COPY_TO_DEVICE, original.mutable_data(), &now[kGuardBytes],
                      original.nbytes());
    }
  }
}

}  // namespace pinion
