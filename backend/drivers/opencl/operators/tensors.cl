// How a kernel finds a tensor's elements, as tensors.h describes. Follows halves.cl.
//
// The operators' kernels are built twice: with T as float and IS_REAL as 1, and with T as long and
// IS_REAL as 0. Both builds also take bools, and the first takes float16 and bfloat16. Those are
// converted to T on load, and back on store.

// On a GPU, a call that is not inlined keeps its stack, and any struct it is given, in private memory.
#define INLINE static __attribute__((always_inline))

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

// Each tensor's offset, in elements, at a position of the walk. The loop is unrolled because a
// variable index would make a GPU copy the walk to each work-item's private memory.
INLINE ulong4 offsets_at(const Walk* walk, ulong position) {
  ulong4 offsets = 0;
#pragma unroll
  for (uint d = 0; d < 8; ++d) {
    if (d < walk->rank) {
      const ulong rest = d + 1 < walk->rank ? position / walk->dimensions[d].size : 0;
      offsets += (position - (rest * walk->dimensions[d].size)) * strides_of(walk, d);
      position = rest;
    }
  }
  return offsets;
}

static T load_element(const global uchar* tensor, int type, ulong offset) {
#if IS_REAL
  return type == BOOL ? tensor[offset] != 0 : load_float(tensor, type, offset);
#else
  return type == BOOL ? tensor[offset] != 0 : ((const global T*)tensor)[offset];
#endif
}

static void store_element(global uchar* tensor, int type, ulong offset, T value) {
  if (type == BOOL) {
    tensor[offset] = value != 0;
  } else {
#if IS_REAL
    store_float(tensor, type, offset, value);
#else
    ((global T*)tensor)[offset] = value;
#endif
  }
}
