// Strided and converting copies.
#include <algorithm>
#include <array>
#include <span>

#include "functions.h"
#include "halves.cl.h"
#include "kernel.h"
#include "lanes.cl.h"
#include "lanes.h"
#include "strided.cl.h"

namespace pinion::drivers::opencl {
namespace {

// halves.cl numbers the types in the same way.
static_assert(PINION_TYPE_BOOL == 1 && PINION_TYPE_INT64 == 6 && PINION_TYPE_FLOAT64 == 10);

Program& strided_program() {
  static auto& program =
      *new Program("strided", {embedded::lanes_cl, embedded::halves_cl, embedded::strided_cl});
  return program;
}

// These two are as in strided.cl.
struct CopyDimension {
  uint64_t size;
  uint64_t to_stride;
  uint64_t from_stride;
};

struct CopyShape {
  uint64_t rank = 0;
  uint64_t rows = 1;
  std::array<CopyDimension, PINION_MAX_RANK + 1> dimensions{};
};

// The copy in as few dimensions as it can have, with `inner` and then the target's smallest stride
// first.
CopyShape shape_of(const PinionStridedCopy& copy, CopyDimension inner) {
  std::array<CopyDimension, PINION_MAX_RANK> given{};
  given.fill({.size = 1, .to_stride = 0, .from_stride = 0});
  for (uint32_t d = 0; d < copy.rank; ++d) {
    given[d] = {copy.sizes[d], copy.to.strides[d], copy.from.strides[d]};
  }
  std::ranges::sort(given, {}, &CopyDimension::to_stride);

  CopyShape shape{.rank = 1, .dimensions = {inner}};
  for (const CopyDimension& next : given) {
    CopyDimension& last = shape.dimensions[shape.rank - 1];
    if (last.size == 1) {
      last = next;
    } else if (next.to_stride == last.size * last.to_stride &&
               next.from_stride == last.size * last.from_stride) {
      last.size *= next.size;
    } else if (next.size > 1) {
      shape.dimensions[shape.rank++] = next;
    }
  }
  for (uint64_t d = 1; d < shape.rank; ++d) {
    shape.rows *= shape.dimensions[d].size;
  }
  return shape;
}

// The bits that are set in any element's address, counting only dimensions from `first` on.
uint64_t address_bits(const PinionStridedCopy& copy, const CopyShape& shape, uint64_t first) {
  uint64_t bits = bits_of(copy.to.address) | bits_of(copy.from.address);
  for (uint64_t d = first; d < shape.rank; ++d) {
    bits |= shape.dimensions[d].to_stride | shape.dimensions[d].from_stride;
  }
  return bits;
}

// An element's bytes are one more dimension. Dimensions contiguous with it are merged into it, and
// it is then copied in the widest units that fit.
void copy_bytes(const Queue& queue, const PinionStridedCopy& copy) {
  static Kernel& kernel = strided_program().kernel("copy_units");
  CopyShape shape = shape_of(copy, {copy.to.element_bytes, 1, 1});
  CopyDimension& inner = shape.dimensions[0];
  uint32_t unit = 1;
  if (inner.to_stride == 1 && inner.from_stride == 1) {
    unit = widest_unit(address_bits(copy, shape, 1) | inner.size);
    inner = {inner.size / unit, unit, unit};
  }
  if (inner.size == 1 && shape.rank > 1) {
    std::shift_left(shape.dimensions.begin(), shape.dimensions.end(), 1);
    shape.rank -= 1;
    shape.rows /= shape.dimensions[0].size;
  }
  const Lanes lanes = lanes_for(queue.device, shape.dimensions[0].size);
  kernel.launch(queue, lanes.grid(shape.rows), copy.to.address, for_reading(copy.from.address),
                shape, lanes, unit);
}

bool is_aligned(const PinionView& view, uint32_t rank) {
  const auto aligned = [&](uint64_t bytes) { return bytes % view.element_bytes == 0; };
  return aligned(bits_of(view.address)) &&
         std::ranges::all_of(std::span(view.strides, rank), aligned);
}

void copy_converting(const Queue& queue, const PinionStridedCopy& copy) {
  static Kernel& kernel = strided_program().kernel("convert_elements");
  for (const PinionView* view : {&copy.to, &copy.from}) {
    if (view->type > PINION_TYPE_FLOAT64) {
      throw Failure(PINION_UNSUPPORTED, "that type is newer than this driver");
    }
    if (view->type == PINION_TYPE_FLOAT64 && !queue.device.has_doubles) {
      throw Failure(PINION_UNSUPPORTED, "converting float64 needs cl_khr_fp64, which '" +
                                            queue.device.name + "' lacks");
    }
    if (!is_aligned(*view, copy.rank)) {
      throw Failure(PINION_UNSUPPORTED, "OpenCL cannot convert elements that are not aligned");
    }
  }
  const CopyShape shape = shape_of(copy, {1, 0, 0});
  const Lanes lanes = lanes_for(queue.device, shape.dimensions[0].size);
  kernel.launch(queue, lanes.grid(shape.rows), copy.to.address, for_reading(copy.from.address),
                shape, lanes, copy.to.type, copy.from.type);
}

PinionStatus copy_strided(int32_t device, PinionStream* stream, const PinionStridedCopy* copy) {
  return on_stream(device, stream, [&](const Queue& queue) {
    if (copy->to.type == copy->from.type) {
      copy_bytes(queue, *copy);
    } else {
      copy_converting(queue, *copy);
    }
  });
}

}  // namespace

void add_strided_copy(PinionDriver& driver) {
  driver.copy_strided = copy_strided;
}

}  // namespace pinion::drivers::opencl
