// How work-items share rows, as lanes.h describes.

typedef struct {
  ulong length;
  ulong shift;
} Lanes;

// One work-item's elements of a row.
typedef struct {
  ulong row;
  ulong begin;
  ulong end;
  ulong step;
} Share;

static Share share_of(Lanes lanes, ulong item) {
  const ulong count = 1UL << lanes.shift;
  const ulong lane = item & (count - 1);
#if IS_CPU
  const ulong piece = (lanes.length + count - 1) >> lanes.shift;
  const Share share = {item >> lanes.shift, lane * piece, min(lanes.length, (lane + 1) * piece), 1};
#else
  const Share share = {item >> lanes.shift, lane, lanes.length, count};
#endif
  return share;
}

#define FOR_EACH_IN(i, share) for (ulong i = (share).begin; i < (share).end; i += (share).step)

// Runs statement(type), with the type that has `unit` bytes.
#define WITH_UNIT(unit, statement) \
  switch (unit) {                  \
    case 1:                        \
      statement(uchar);            \
      break;                       \
    case 2:                        \
      statement(ushort);           \
      break;                       \
    case 4:                        \
      statement(uint);             \
      break;                       \
    case 8:                        \
      statement(uint2);            \
      break;                       \
    default:                       \
      statement(uint4);            \
  }

// Copies a share of a row whose elements have `unit` bytes.
static void copy_share(global uchar* to, const global uchar* from, Share share, uint unit) {
#define COPY(type)                                         \
  FOR_EACH_IN(i, share) {                                  \
    ((global type*)to)[i] = ((const global type*)from)[i]; \
  }
  WITH_UNIT(unit, COPY)
#undef COPY
}

// The pattern from byte `start` % 16 to the end of that half of it, on a little-endian device. An
// array of bytes with a variable index would be spilled to a GPU's private memory.
static ulong pattern_from(uchar16 pattern, ulong start) {
  const ulong2 halves = as_ulong2(pattern);
  return (start % 16 < 8 ? halves.x : halves.y) >> (start % 8 * 8);
}

// Byte i of the row becomes byte i % 16 of `fill`.
static void fill_share(global uchar* to, uchar16 fill, Share share, uint unit) {
#define FILL(type)                                                \
  FOR_EACH_IN(i, share) {                                         \
    ((global type*)to)[i] = pattern_from(fill, i * sizeof(type)); \
  }
  if (unit == 1) {
    FILL(uchar)
  } else if (unit == 2) {
    FILL(ushort)
  } else if (unit == 4) {
    FILL(uint)
  } else if (unit == 8) {
    FILL(ulong)
  } else {
    FOR_EACH_IN(i, share) {
      ((global uchar16*)to)[i] = fill;
    }
  }
#undef FILL
}
