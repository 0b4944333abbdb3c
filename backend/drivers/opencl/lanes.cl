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

// Byte i of the row becomes byte i % 16 of `fill`.
static void fill_share(global uchar* to, uchar16 fill, Share share, uint unit) {
  union {
    uchar16 whole;
    uchar of_uchar[16];
    ushort of_ushort[8];
    uint of_uint[4];
    uint2 of_uint2[2];
    uint4 of_uint4[1];
  } pattern = {fill};
#define FILL(type)                                                      \
  FOR_EACH_IN(i, share) {                                               \
    ((global type*)to)[i] = pattern.of_##type[i % (16 / sizeof(type))]; \
  }
  WITH_UNIT(unit, FILL)
#undef FILL
}
