/* The numbers that an embedding's new row starts with, for the embedding extension's initialize().
 *
 * This header compiles as C99, C++, CUDA and OpenCL C 1.2. In OpenCL C, put the text of
 * hash_layout.h before it.
 *
 * Resumed runs depend on these exact numbers. They use only operations that IEEE 754 defines to the
 * last bit, and so no logarithm or sine from a library. Compile them with correctly rounded
 * division and square roots, and without fused multiply-adds.
 */
#ifndef PINION_EMBEDDING_INITIALIZER_H
#define PINION_EMBEDDING_INITIALIZER_H

#ifdef PINION_HASH_OPENCL
#define PINION_SQUARE_ROOT sqrt
#else
#include <math.h>

#include "hash_layout.h"
#define PINION_SQUARE_ROOT sqrtf
#endif

typedef union PinionFloatBits {
  PinionU32 bits;
  float number;
} PinionFloatBits;

/* Two bijections in which each bit of the input changes each bit of the output. */
PINION_HASH_FUNCTION PinionU64 pinion_mix64(PinionU64 word) {
  word = (word ^ (word >> 30U)) * 0xBF58476D1CE4E5B9U;
  word = (word ^ (word >> 27U)) * 0x94D049BB133111EBU;
  return word ^ (word >> 31U);
}

PINION_HASH_FUNCTION PinionU32 pinion_mix32(PinionU32 word) {
  word = (word ^ (word >> 16U)) * 0x85EBCA6BU;
  word = (word ^ (word >> 13U)) * 0xC2B2AE35U;
  return word ^ (word >> 16U);
}

/* What all numbers of a key's row are drawn from. */
PINION_HASH_FUNCTION PinionU64 pinion_row_stream(PinionU64 key, PinionU64 seed) {
  return pinion_mix64(pinion_mix64(key) ^ pinion_mix64(seed + 0x9E3779B97F4A7C15U));
}

PINION_HASH_FUNCTION float pinion_uniform(PinionU64 stream, PinionU32 column) {
  const PinionU32 counter = pinion_mix32((PinionU32)stream + (column * 0x9E3779B9U));
  return (float)(int)(pinion_mix32(counter ^ (PinionU32)(stream >> 32U)) >> 8U) * 0x1p-24F;
}

/* With x = 2^e * m and m near 1, log(m) = 2 * atanh((m - 1) / (m + 1)), whose series is short. */
PINION_HASH_FUNCTION float pinion_logarithm(float x) {
  const PinionU32 root_of_half = 0x3F3504F3;
  PinionFloatBits m;
  m.number = x;
  const PinionU32 shifted = m.bits + (0x3F800000U - root_of_half);
  m.bits = (shifted & 0x7FFFFFU) + root_of_half;
  const float t = (m.number - 1) / (m.number + 1);
  const float t2 = t * t;
  const float series = 2 + (t2 * ((2.F / 3) + (t2 * ((2.F / 5) + (t2 * (2.F / 7))))));
  return ((float)((int)(shifted >> 23U) - 127) * 0x1.62E43p-1F) + (t * series);
}

typedef struct PinionNormalPair {
  float first;
  float second;
} PinionNormalPair;

/* The Box-Muller transform. The angle is drawn in an eighth of the circle, where Taylor's series is
 * short, and three more bits reflect it into the others. */
PINION_HASH_FUNCTION PinionNormalPair pinion_normal_pair(PinionU64 stream, PinionU32 pair) {
  const PinionU32 counter = pinion_mix32((PinionU32)stream + (pair * 0x9E3779B9U));
  const PinionU32 for_radius = pinion_mix32(counter ^ (PinionU32)(stream >> 32U));
  const PinionU32 for_angle = pinion_mix32(for_radius + counter);
  const float uniform = (float)(int)((for_radius >> 1U) | 1U) * 0x1p-31F;
  const float radius = PINION_SQUARE_ROOT(-2 * pinion_logarithm(uniform));
  const float x = (float)(int)(for_angle >> 3U) * 0x1.921FB6p-30F; /* pi / 2^31 */
  const float x2 = x * x;
  const float sine = x * (1 - (x2 * ((1.F / 6) - (x2 * ((1.F / 120) - (x2 * (1.F / 5040)))))));
  const float cosine = PINION_SQUARE_ROOT(1 - (sine * sine));
  const float first = radius * ((for_angle & 4U) != 0 ? sine : cosine);
  const float second = radius * ((for_angle & 4U) != 0 ? cosine : sine);
  const PinionNormalPair numbers = {(for_angle & 1U) != 0 ? -first : first,
                                    (for_angle & 2U) != 0 ? -second : second};
  return numbers;
}

/* The x of one element. Each 16 columns have the first numbers of 8 pairs, and then the second. */
PINION_HASH_FUNCTION float pinion_initial_number(PinionU64 stream, PinionU64 column,
                                                 PinionU32 uniform) {
  if (uniform != 0) {
    return pinion_uniform(stream, (PinionU32)column);
  }
  const PinionNormalPair pair =
      pinion_normal_pair(stream, (PinionU32)((column / 16 * 8) + (column % 8)));
  return column % 16 < 8 ? pair.first : pair.second;
}

#endif /* PINION_EMBEDDING_INITIALIZER_H */
