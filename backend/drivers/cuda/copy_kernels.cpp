// Strided and converting copies.
#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "backend/drivers/cuda/convert.h"
#include "backend/drivers/cuda/functions.h"
#include "backend/drivers/cuda/kernel_parts.h"

namespace pinion::drivers::cuda {
namespace {

constexpr uint32_t kPackElements = 4;

// An item is one element, or for a conversion `kCount` adjacent ones.
template <uint32_t kCount>
struct CopyItem {
  PinionStridedCopy copy;
  uint32_t unit;

  PINION_HOST_DEVICE void operator()(uint64_t item) const {
    auto* to = static_cast<std::byte*>(copy.to.address);
    const auto* from = static_cast<const std::byte*>(copy.from.address);
    for (uint32_t dim = copy.rank; dim-- > 0;) {
      const uint64_t rest = dim > 0 ? item / copy.sizes[dim] : 0;
      const uint64_t index = item - (rest * copy.sizes[dim]);
      to += index * copy.to.strides[dim];
      from += index * copy.from.strides[dim];
      item = rest;
    }
    if (kCount > 1 || copy.to.type != PINION_TYPE_BYTES) {
      convert<kCount>(to, copy.to.type, from, copy.from.type);
    } else {
      for (uint32_t done = 0; done < copy.to.element_bytes; done += unit) {
        store_unit(to + done, load_unit(from + done, unit), unit);
      }
    }
  }
};

// The same copy in as few dimensions as it can have, with the target's smallest stride last.
PinionStridedCopy simplified(const PinionStridedCopy& copy) {
  std::array<uint32_t, PINION_MAX_RANK> order{};
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order.begin(), order.begin() + copy.rank, [&](uint32_t a, uint32_t b) {
    return copy.to.strides[a] > copy.to.strides[b];
  });
  PinionStridedCopy result = copy;
  result.rank = 0;
  for (uint32_t i = 0; i < copy.rank; ++i) {
    const uint32_t dim = order[i];
    const uint64_t size = copy.sizes[dim];
    if (size == 1) {
      continue;
    }
    const bool joins = result.rank > 0 &&
                       result.to.strides[result.rank - 1] == size * copy.to.strides[dim] &&
                       result.from.strides[result.rank - 1] == size * copy.from.strides[dim];
    const uint32_t last = joins ? result.rank - 1 : result.rank++;
    result.sizes[last] = joins ? result.sizes[last] * size : size;
    result.to.strides[last] = copy.to.strides[dim];
    result.from.strides[last] = copy.from.strides[dim];
  }
  return result;
}

// The bits that are set in the view's address, or in its first `dims` strides.
uint64_t offset_bits(const PinionView& view, uint32_t dims) {
  return std::accumulate(view.strides, view.strides + dims, bits_of(view.address), std::bit_or());
}

// Whether the last dimension can be taken `count` elements at a time.
bool is_packable(const PinionView& view, uint32_t rank, uint32_t count) {
  const uint32_t alignment = std::min(count * view.element_bytes, kWidestAccess);
  return view.strides[rank - 1] == view.element_bytes &&
         offset_bits(view, rank - 1) % alignment == 0;
}

template <uint32_t kCount>
void launch_copy(cudaStream_t queue, const PinionStridedCopy& copy) {
  const uint64_t bits =
      offset_bits(copy.to, copy.rank) | offset_bits(copy.from, copy.rank) | copy.to.element_bytes;
  launch(queue, std::accumulate(copy.sizes, copy.sizes + copy.rank, uint64_t{1}, std::multiplies()),
         CopyItem<kCount>{copy, widest_unit(bits)});
}

// Copies as many whole packs of `count` as the last dimension holds, and leaves the rest in `copy`.
void copy_packs(cudaStream_t queue, PinionStridedCopy& copy, uint32_t count) {
  const uint32_t last = copy.rank - 1;
  PinionStridedCopy packs = copy;
  packs.sizes[last] /= count;
  copy.sizes[last] %= count;
  for (const auto side : {&PinionStridedCopy::to, &PinionStridedCopy::from}) {
    PinionView& view = packs.*side;
    view.strides[last] = view.element_bytes *= count;
    (copy.*side).address =
        static_cast<std::byte*>(view.address) + (packs.sizes[last] * view.element_bytes);
  }
  if (copy.to.type == PINION_TYPE_BYTES) {
    launch_copy<1>(queue, packs);
  } else {
    launch_copy<kPackElements>(queue, packs);
  }
}

PinionStatus copy_strided(int32_t device, PinionStream* stream, const PinionStridedCopy* request) {
  return on_stream(device, stream, [&](cudaStream_t queue) {
    if (request->to.type > PINION_TYPE_FLOAT64 || request->from.type > PINION_TYPE_FLOAT64) {
      throw Failure(PINION_UNSUPPORTED, "that type is newer than this driver");
    }
    PinionStridedCopy copy = simplified(*request);
    const uint32_t count =
        copy.to.type == PINION_TYPE_BYTES ? kWidestAccess / copy.to.element_bytes : kPackElements;
    if (copy.rank > 0 && count > 1 && is_packable(copy.to, copy.rank, count) &&
        is_packable(copy.from, copy.rank, count)) {
      copy_packs(queue, copy, count);
    }
    launch_copy<1>(queue, copy);
  });
}

}  // namespace

void add_strided_copy(PinionDriver& driver) {
  driver.copy_strided = copy_strided;
}

}  // namespace pinion::drivers::cuda
