// How a kernel finds a tensor's elements, as tensors.h describes.
//
// The operators' kernels are built twice: with T as float and IS_REAL as 1, and with T as long and
// IS_REAL as 0. Both builds also take bools, which are converted to T on load and back on store.

#define BOOL 1  // PINION_TYPE_BOOL

typedef struct {
  ulong size;
  ulong strides[4];
} Dimension;

typedef struct {
  ulong rank;
  ulong count;
  Dimension dimensions[8];
} Walk;

static ulong4 strides_of(const Walk* walk, uint d) {
  const ulong* strides = walk->dimensions[d].strides;
  return (ulong4)(strides[0], strides[1], strides[2], strides[3]);
}

// Each tensor's offset, in elements, at a position of the walk. Unless the loop is unrolled, each
// work-item needs a copy of the walk in memory.
static ulong4 offsets_at(const Walk* walk, ulong position) {
  ulong4 offsets = 0;
#pragma unroll
  for (uint d = 0; d < 7; ++d) {
    if (d + 1 == walk->rank) {
      return offsets + (position * strides_of(walk, d));
    }
    const ulong rest = position / walk->dimensions[d].size;
    offsets += (position - (rest * walk->dimensions[d].size)) * strides_of(walk, d);
    position = rest;
  }
  return offsets + (position * strides_of(walk, 7));
}

static T load_element(const global uchar* tensor, int type, ulong offset) {
  return type == BOOL ? tensor[offset] != 0 : ((const global T*)tensor)[offset];
}

static void store_element(global uchar* tensor, int type, ulong offset, T value) {
  if (type == BOOL) {
    tensor[offset] = value != 0;
  } else {
    ((global T*)tensor)[offset] = value;
  }
}
