#include "ops/memory/packed_copies.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/strides.h>
#include <pinion/pinning.h>

#include <algorithm>
#include <cstring>

#include "backend/torch/compat.h"

namespace pinion {
namespace {

// Copying more takes so long that a wait does not matter, and the pinned pool would keep it.
constexpr int64_t kMostPinned = 64U << 20U;
// Of each tensor in a pack, and enough for any vector access.
constexpr int64_t kPackAlignment = 16;
// Copying these bytes between two tensors is faster than starting another copy.
constexpr int64_t kWidestGap = 64U << 10U;

int64_t aligned(int64_t bytes) {
  return (bytes + kPackAlignment - 1) / kPackAlignment * kPackAlignment;
}

// Where it cannot be pinned, a copy is still right, but waits.
at::Tensor host_bytes(int64_t count, at::Device device) {
  if (count <= kMostPinned) {
    try {
      if (device.is_cuda()) {  // by name, as Pinion may be the accelerator
        return at::detail::empty_generic({count}, at::getHostAllocator(at::kCUDA),
                                         c10::DispatchKeySet(c10::DispatchKey::CPU), at::kByte, {});
      }
      return pinned_empty({count}, at::kByte);
    } catch (const c10::OutOfMemoryError&) {  // NOLINT(bugprone-empty-catch)
    }
  }
  return at::empty({count}, at::kByte);
}

at::Tensor bytes_of(const at::Tensor& base, int64_t first, int64_t count) {
  return compat::view_of(base, at::kByte, {count}, {1}, first);
}

at::Tensor unpacked_like(const at::Tensor& like, const at::Tensor& pack, int64_t byte) {
  return compat::view_of(pack, like.scalar_type(), like.sizes(),
                         c10::contiguous_strides(like.sizes()), byte / like.itemsize());
}

at::Tensor plain_and_contiguous(const at::Tensor& tensor) {
  const bool is_so = tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
  return is_so ? tensor : tensor.resolve_conj().resolve_neg().contiguous();
}

int64_t first_byte(const at::Tensor& tensor) {
  return tensor.storage_offset() * tensor.itemsize();
}

// Some bytes of a storage on the device, and the tensors in them.
struct Stretch {
  int64_t begin;
  int64_t end;
  std::vector<at::Tensor*> tensors;
};

std::vector<Stretch> stretches_of(std::vector<at::Tensor*> tensors) {
  std::ranges::sort(tensors, {}, [](const at::Tensor* tensor) {
    return std::pair(tensor->storage().unsafeGetStorageImpl(), first_byte(*tensor));
  });
  std::vector<Stretch> stretches;
  for (at::Tensor* tensor : tensors) {
    const int64_t begin = first_byte(*tensor);
    if (stretches.empty() || !stretches.back().tensors[0]->is_alias_of(*tensor) ||
        begin > stretches.back().end + kWidestGap) {
      stretches.push_back({begin / kPackAlignment * kPackAlignment, begin, {}});
    }
    Stretch& last = stretches.back();
    last.end = std::max(last.end, begin + static_cast<int64_t>(tensor->nbytes()));
    last.tensors.push_back(tensor);
  }
  return stretches;
}

}  // namespace

void upload_together(const std::vector<at::Tensor*>& tensors, at::Device device) {
  std::vector<std::pair<at::Tensor*, int64_t>> places;
  int64_t size = 0;
  for (at::Tensor* tensor : tensors) {
    if (!tensor->defined() || tensor->device() == device) {
      continue;
    }
    if (!tensor->is_cpu() || tensor->nbytes() > kMostPinned) {
      *tensor = tensor->to(device).contiguous();
      continue;
    }
    places.emplace_back(tensor, size);
    size += aligned(static_cast<int64_t>(tensor->nbytes()));
  }
  if (places.empty()) {
    return;
  }
  const at::Tensor staged = host_bytes(size, device);
  for (const auto& [tensor, byte] : places) {
    std::copy_n(static_cast<const uint8_t*>(plain_and_contiguous(*tensor).const_data_ptr()),
                tensor->nbytes(), staged.mutable_data_ptr<uint8_t>() + byte);
  }
  const at::Tensor pack = at::empty({size}, at::device(device).dtype(at::kByte));
  pack.copy_(staged, /*non_blocking=*/true);
  for (const auto& [tensor, byte] : places) {
    *tensor = unpacked_like(*tensor, pack, byte);
  }
}

void download_together(const std::vector<at::Tensor*>& tensors) {
  std::vector<at::Tensor*> wanted;
  for (at::Tensor* tensor : tensors) {
    if (!tensor->defined() || tensor->is_cpu()) {
      continue;
    }
    const bool can_pack = compat::is_plain(*tensor) && tensor->numel() > 0 &&
                          (tensor->is_cuda() || is_pinion(*tensor)) &&
                          (wanted.empty() || tensor->device() == wanted[0]->device());
    *tensor = plain_and_contiguous(can_pack ? *tensor : tensor->cpu());
    can_pack ? wanted.push_back(tensor) : void();
  }
  if (wanted.empty()) {
    return;
  }
  const at::Device device = wanted[0]->device();
  const std::vector<Stretch> stretches = stretches_of(std::move(wanted));
  int64_t size = 0;
  for (const Stretch& stretch : stretches) {
    size += aligned(stretch.end - stretch.begin);
  }
  const at::Tensor pack = host_bytes(size, device);
  std::vector<std::pair<at::Tensor*, at::Tensor>> copies;
  for (int64_t byte = 0; const auto& [begin, end, own] : stretches) {
    bytes_of(pack, byte, end - begin)
        .copy_(bytes_of(*own[0], begin, end - begin), /*non_blocking=*/true);
    for (at::Tensor* tensor : own) {
      copies.emplace_back(tensor, unpacked_like(*tensor, pack, byte + first_byte(*tensor) - begin));
    }
    byte += aligned(end - begin);
  }
  c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
  for (auto& [tensor, copy] : copies) {
    *tensor = std::move(copy);
  }
}

}  // namespace pinion
