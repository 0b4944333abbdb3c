// float16 and bfloat16 as their bits, which needs no extension. Results are the CPU's, bit for bit,
// even on a device that flushes subnormal floats.

// The PinionTypes of driver.h.
enum { BYTES, BOOL, UINT8, INT8, INT16, INT32, INT64, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };

static float from_bfloat16(ushort bits) {
  return as_float((uint)bits << 16);
}

// To nearest, ties to even.
static ushort to_bfloat16(float number) {
  const uint bits = as_uint(number);
  return (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

#define BIAS_GAP ((127U - 15U) << 23)

static float from_float16(ushort bits) {
  const uint exponent = bits & 0x7C00U;
  const uint normal = ((bits & 0x7FFFU) << 13) + BIAS_GAP;
  const uint subnormal = as_uint(as_float(normal + (1U << 23)) - 0x1p-14F);
  const uint size = exponent == 0 ? subnormal : normal + (exponent == 0x7C00 ? BIAS_GAP : 0);
  return as_float(size | ((bits & 0x8000U) << 16));
}

// To nearest, ties to even.
static ushort to_float16(float number) {
  const uint size = as_uint(number) & 0x7FFFFFFF;
  // The ulp of 0.5F equals that of a float16 subnormal, so the addition does the rounding.
  const uint subnormal = as_uint(as_float(size) + 0.5F) - 0x3F000000;
  const uint normal = (size - BIAS_GAP + 0xFFF + ((size >> 13) & 1)) >> 13;
  const uint finite = size < 0x38800000 ? subnormal : normal;
  const uint other = size > 0x7F800000 ? 0x7E00 : 0x7C00;
  return (size < 0x47800000 ? finite : other) | ((as_uint(number) >> 16) & 0x8000);
}

// Element `i` of an array of FLOAT32, FLOAT16 or BFLOAT16.
static float load_float(const global uchar* array, int type, ulong i) {
  if (type == FLOAT32) {
    return ((const global float*)array)[i];
  }
  const ushort bits = ((const global ushort*)array)[i];
  return type == FLOAT16 ? from_float16(bits) : from_bfloat16(bits);
}

static void store_float(global uchar* array, int type, ulong i, float number) {
  if (type == FLOAT32) {
    ((global float*)array)[i] = number;
  } else {
    ((global ushort*)array)[i] = type == FLOAT16 ? to_float16(number) : to_bfloat16(number);
  }
}
