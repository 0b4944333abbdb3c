// The kernel of every elementwise operator. Follows tensors.cl, and the FORMULAS of formulas.h.
//
// A work-item takes WIDTH adjacent elements as one vector. So it chooses the formula once for all
// of them, and uses a CPU's vector instructions.

#if IS_CPU
#define WIDTH 16
#define LANES (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
#define ROTATED s123456789abcdef0
#else
#define WIDTH 4
#define LANES (0, 1, 2, 3)
#define ROTATED s1230
#endif

#define PASTE(left, right) left##right
#define JOIN(left, right) PASTE(left, right)
#define WIDE(name) JOIN(name, WIDTH)

typedef WIDE(T) Vector;
#define TO_VECTOR JOIN(convert_, WIDE(T))
#define ZERO ((Vector)0)

// Unlike max() and min(), these give NaN if either is.
INLINE Vector larger(Vector a, Vector b) {
  return a > b || a != a ? a : b;
}

INLINE Vector smaller(Vector a, Vector b) {
  return a < b || a != a ? a : b;
}

#if IS_REAL
#define MAGNITUDE fabs

// The CPU also uses sqrt() for exponents of +-0.5. It differs from pow() at -0 and -infinity.
INLINE Vector power(Vector x, float exponent) {
  if (exponent == 2) {
    return x * x;
  }
  if (fabs(exponent) == 0.5F) {
    return exponent > 0 ? sqrt(x) : 1 / sqrt(x);
  }
  return pow(x, (Vector)exponent);
}

#define GELU_SCALE (M_2_SQRTPI_F * M_SQRT1_2_F)
#define GELU_CUBIC 0.044715F

INLINE Vector normal_cdf(Vector x, bool approximate) {
  // The approximation is (1 + tanh(y)) / 2, in a form that reaches 0 on every implementation.
  return approximate ? 1 / (1 + exp(-2 * GELU_SCALE * (x + (GELU_CUBIC * x * x * x))))
                     : 0.5F * (1 + erf(x * M_SQRT1_2_F));
}

INLINE Vector gelu_slope(Vector x, bool approximate) {
  const Vector cdf = normal_cdf(x, approximate);
  const Vector density = approximate ? 2 * cdf * (1 - cdf) * (1 + (3 * GELU_CUBIC * x * x))
                                     : 0.5F * exp(-0.5F * x * x);
  return cdf + (x * GELU_SCALE * density);
}
#else
#define MAGNITUDE abs
#endif

#define ABSENT (-1)
#define NUMBER 0

typedef struct {
  ulong offset;  // in bytes
  long integer;
  float real;
  int type;  // ABSENT, NUMBER, or a tensor's PinionType
} Operand;

typedef struct {
  Walk walk;
  Operand operands[5];  // the result, then a, b, c and d
  ulong formula;
  ulong vectors;
} Job;

INLINE Vector number_of(Operand operand) {
  return (Vector)(IS_REAL ? (T)operand.real : (T)operand.integer);
}

INLINE Vector load_adjacent(const global uchar* tensor, int type, ulong offset) {
#if IS_REAL
  if (type == FLOAT16) {
    return WIDE(vload_half)(0, (const global half*)tensor + offset);
  }
  if (type == BFLOAT16) {
    const WIDE(ushort) bits = WIDE(vload)(0, (const global ushort*)tensor + offset);
    return WIDE(as_float)(WIDE(convert_uint)(bits) << 16);
  }
#endif
  return type == BOOL ? TO_VECTOR(-(WIDE(vload)(0, tensor + offset) != (uchar)0))
                      : WIDE(vload)(0, (const global T*)tensor + offset);
}

INLINE void store_adjacent(global uchar* tensor, int type, ulong offset, Vector value) {
  if (type == BOOL) {
    WIDE(vstore)(WIDE(convert_uchar)(-(value != 0)), 0, tensor + offset);
#if IS_REAL
  } else if (type == FLOAT16) {
    JOIN(WIDE(vstore_half), _rte)(value, 0, (global half*)tensor + offset);
  } else if (type == BFLOAT16) {
    const WIDE(uint) bits = WIDE(as_uint)(value);
    const WIDE(uint) rounded = value != value ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    WIDE(vstore)(WIDE(convert_ushort)(rounded), 0, (global ushort*)tensor + offset);
#endif
  } else {
    WIDE(vstore)(value, 0, (global T*)tensor + offset);
  }
}

// Only the first `used` elements of a vector are in the tensor. They pass through the first lane one
// by one, as an array of them would be in a GPU's private memory.
INLINE Vector load_vector(const global uchar* buffer, Operand operand, ulong offset, ulong stride,
                          uint used) {
  if (operand.type <= NUMBER) {
    return number_of(operand);
  }
  const global uchar* tensor = buffer + operand.offset;
  if (stride == 0) {
    return (Vector)load_element(tensor, operand.type, offset);
  }
  if (stride == 1 && used == WIDTH) {
    return load_adjacent(tensor, operand.type, offset);
  }
  Vector value = ZERO;
  for (uint k = 0; k < WIDTH; ++k) {
    value.s0 = k < used ? load_element(tensor, operand.type, offset + (k * stride)) : 0;
    value = value.ROTATED;
  }
  return value;
}

INLINE void store_vector(global uchar* buffer, Operand operand, ulong offset, ulong stride,
                         uint used, Vector value) {
  global uchar* tensor = buffer + operand.offset;
  if (stride == 1 && used == WIDTH) {
    store_adjacent(tensor, operand.type, offset, value);
    return;
  }
  for (uint k = 0; k < used; ++k) {
    store_element(tensor, operand.type, offset + (k * stride), value.s0);
    value = value.ROTATED;
  }
}

INLINE Vector evaluate(const Job* job, ulong position, Vector a, Vector b, Vector c, Vector d) {
  const Vector i = (T)position + (Vector)LANES;
  const T count = job->walk.count;
  const bool gives_bool = job->operands[0].type == BOOL;
  const bool has_b = job->operands[2].type != ABSENT;
  const bool has_c = job->operands[3].type != ABSENT;
#define FORMULA(row, expression) \
  case row:                      \
    return TO_VECTOR(expression);
  switch (job->formula) { FORMULAS }
  return ZERO;
}

kernel void elementwise(global uchar* result, const global uchar* a, const global uchar* b,
                        const global uchar* c, Job job) {
  const ulong length = job.walk.dimensions[0].size;
  const ulong vectors_in_row = (length + WIDTH - 1) / WIDTH;
  FOR_EACH(vector, job.vectors) {
    const ulong row = job.walk.rank > 1 ? vector / vectors_in_row : 0;
    const ulong column = (vector - (row * vectors_in_row)) * WIDTH;
    const ulong position = (row * length) + column;
    const uint used = min(length - column, (ulong)WIDTH);
    const ulong4 at = offsets_at(&job.walk, position);
    const ulong4 step = strides_of(&job.walk, 0);
    const Vector value =
        evaluate(&job, position, load_vector(a, job.operands[1], at.y, step.y, used),
                 load_vector(b, job.operands[2], at.z, step.z, used),
                 load_vector(c, job.operands[3], at.w, step.w, used), number_of(job.operands[4]));
    store_vector(result, job.operands[0], at.x, step.x, used, value);
  }
}

#if IS_REAL && HAS_DOUBLES
kernel void reciprocal_of_doubles(BUFFER(to), BUFFER(from), Walk walk) {
  FOR_EACH(position, walk.count) {
    const ulong4 at = offsets_at(&walk, position);
    AT(double, to)[at.x] = 1 / AT(double, from)[at.y];
  }
}
#endif
