// Strided and converting copies. Follows lanes.cl and halves.cl.

typedef struct {
  ulong size;
  ulong to_stride;  // in bytes
  ulong from_stride;
} Dimension;

// An element's bytes add one to PINION_MAX_RANK.
#define MAX_RANK 9

// The innermost dimension is first, and is a row.
typedef struct {
  ulong rank;
  ulong rows;
  Dimension dimensions[MAX_RANK];
} Shape;

// The offsets of a row in the target, as x, and in the source, as y. The loop is unrolled because a
// variable index would make a GPU copy the shape to each work-item's private memory.
static ulong2 row_start(const Shape* shape, ulong row) {
  ulong2 start = 0;
#pragma unroll
  for (uint d = 1; d < MAX_RANK; ++d) {
    if (d < shape->rank) {
      const Dimension dimension = shape->dimensions[d];
      const ulong rest = d + 1 < shape->rank ? row / dimension.size : 0;
      const ulong index = row - (rest * dimension.size);
      start += index * (ulong2)(dimension.to_stride, dimension.from_stride);
      row = rest;
    }
  }
  return start;
}

kernel void copy_units(BUFFER(to), BUFFER(from), Shape shape, Lanes lanes, uint unit) {
  const Dimension inner = shape.dimensions[0];
  FOR_EACH(item, shape.rows << lanes.shift) {
    const Share share = share_of(lanes, item);
    const ulong2 start = row_start(&shape, share.row);
    global uchar* to = AT(uchar, to) + start.x;
    const global uchar* from = AT(uchar, from) + start.y;
#define COPY(type)                                             \
  FOR_EACH_IN(i, share) {                                      \
    *(global type*)(to + (i * inner.to_stride)) =              \
        *(const global type*)(from + (i * inner.from_stride)); \
  }
    WITH_UNIT(unit, COPY)
#undef COPY
  }
}

static long load_integer(const global uchar* from, int type) {
  switch (type) {
    case BOOL:
      return *from != 0;
    case UINT8:
      return *from;
    case INT8:
      return *(const global char*)from;
    case INT16:
      return *(const global short*)from;
    case INT32:
      return *(const global int*)from;
    default:
      return *(const global long*)from;
  }
}

static void store_integer(global uchar* to, int type, long number) {
  switch (type) {
    case BOOL:
      *to = number != 0;
      break;
    case UINT8:
    case INT8:
      *to = (uchar)number;
      break;
    case INT16:
      *(global ushort*)to = (ushort)number;
      break;
    case INT32:
      *(global uint*)to = (uint)number;
      break;
    default:
      *(global long*)to = number;
  }
}

// A number is loaded as a long, a float or a double, whichever holds it exactly. As in PyTorch, it
// becomes a narrow integer by way of a long, and a 16-bit float by way of a float.
#define STORE(to, type, number, is_nonzero)                              \
  if (type <= INT64) {                                                   \
    store_integer(to, type, type == BOOL ? (is_nonzero) : (long)number); \
  } else if (type <= FLOAT32) {                                          \
    store_float(to, type, 0, (float)number);                             \
  } else {                                                               \
    STORE_DOUBLE(to, number);                                            \
  }

#if HAS_DOUBLES
#define STORE_DOUBLE(to, number) *(global double*)to = number
#else
#define STORE_DOUBLE(to, number)  // the driver declines such a copy
#endif

static void convert(global uchar* to, int to_type, const global uchar* from, int from_type) {
  if (from_type <= INT64) {
    const long number = load_integer(from, from_type);
    STORE(to, to_type, number, number != 0)
  } else if (from_type <= FLOAT32) {
    // A device may flush a subnormal float to zero, so its bits are tested.
    const float number = load_float(from, from_type, 0);
    STORE(to, to_type, number, (as_uint(number) << 1) != 0)
  } else {
#if HAS_DOUBLES
    const double number = *(const global double*)from;
    STORE(to, to_type, number, number != 0)
#endif
  }
}

// The types are arguments, as a program for each pair would take far longer to build.
kernel void convert_elements(BUFFER(to), BUFFER(from), Shape shape, Lanes lanes, int to_type,
                             int from_type) {
  const Dimension inner = shape.dimensions[0];
  FOR_EACH(item, shape.rows << lanes.shift) {
    const Share share = share_of(lanes, item);
    const ulong2 start = row_start(&shape, share.row);
    FOR_EACH_IN(i, share) {
      convert(AT(uchar, to) + start.x + (i * inner.to_stride), to_type,
              AT(uchar, from) + start.y + (i * inner.from_stride), from_type);
    }
  }
}
