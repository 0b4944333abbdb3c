/* The optional driver extension that initializes and pools embedding rows, sums their gradients,
 * steps them, and expands quantised rows.
 *
 * `type` is FLOAT32, FLOAT16 or BFLOAT16. Arithmetic is in float, and is rounded to `type` once at
 * the end. Pointers are device addresses, aligned only to their elements. The structs themselves
 * are valid during the call only. The rules of driver.h apply.
 */
#ifndef PINION_EMBEDDING_EXTENSION_H
#define PINION_EMBEDDING_EXTENSION_H

#include "driver.h"
#include "hash_extension.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The name to give to get_extension(). */
#define PINION_EMBEDDING_EXTENSION "pinion.embedding"

/* A bag is summed in chunks of this many positions, each in order. The chunks' sums are then added
 * in order. Many threads can thus share a long bag, and still give the same result on every run. */
#define PINION_POOL_CHUNK 256

/* Sums bags of rows. The backward pass is the same call: its table is the gradient of the result,
 * and it has one bag for each distinct row. */
typedef struct PinionEmbeddingPool {
  size_t struct_size;
  PinionType type; /* of `table` and `out` */
  uint64_t width;
  const void* table;
  uint64_t row_count;
  uint64_t row_stride; /* elements from one row to the next; may be 0 */

  const int64_t* rows; /* a row that is negative, or not below row_count, is skipped */
  uint64_t count;
  /* Bag i has the positions from offsets[i] up to offsets[i + 1]. Offsets never decrease, and are
   * at most `count`. If this is NULL, out[i] is a copy of row rows[i], and the next three fields
   * are NULL. */
  const int64_t* offsets;
  const void* weights; /* or NULL; a float for each position, which multiplies its row */
  /* Unless this is NULL, each sum is divided by the number of rows in it, or by 1 if it has none,
   * and those divisors are written here as floats. */
  void* divisors;
  void* scratch; /* 2 * (count / PINION_POOL_CHUNK + 1) rows of `width` floats */

  void* out;     /* receives `bags` adjacent rows, which are zero where nothing was summed */
  uint64_t bags; /* never 0 */
} PinionEmbeddingPool;

/* With g the gradient, a row becomes decay * row - learning_rate * d. */
typedef int32_t PinionStepRule;
enum {
  PINION_STEP_SGD = 0,              /* d = g */
  PINION_STEP_ADAGRAD = 1,          /* squares += g * g; d = g / (sqrt(squares) + eps) */
  PINION_STEP_ROW_WISE_ADAGRAD = 2, /* the same with the row's mean of g * g */
  /* averages += (1 - beta1) * (g - averages); squares += (1 - beta2) * (g * g - squares);
   * d = averages / (sqrt(squares) + eps). The bias correction is in learning_rate. */
  PINION_STEP_ADAM = 3
};

/* Updates some rows of a contiguous weight, and their optimizer state. */
typedef struct PinionEmbeddingStep {
  size_t struct_size;
  PinionType type; /* of `weight` and `gradient` */
  PinionStepRule rule;
  uint64_t width;
  void* weight;
  uint64_t row_count;
  void* squares;  /* floats in the weight's shape, or one for each row; NULL if the rule has none */
  void* averages; /* floats in the weight's shape; NULL if the rule has none */

  const int64_t* rows;  /* distinct, and in bounds; NULL means all of them */
  const void* gradient; /* `count` adjacent rows */
  uint64_t count;       /* never 0 */

  double learning_rate;
  double decay;
  double eps;
  double beta1;
  double beta2;

  /* Since version 1.2. Unless this is 0, a FLOAT16 or BFLOAT16 weight is rounded stochastically.
   * With e the element's index in `weight`, and in 32-bit arithmetic,
   *   n = (e ^ (e >> 32)) * 0x9E3779B9 + rounding_seed * 0x7F4A7C15,
   *   n = (n ^ (n >> 16)) * 0x85EBCA6B,  n = (n ^ (n >> 13)) * 0xC2B2AE35.
   * A result's size is rounded up if n / 2^32 and the part of a last place that truncation would
   * drop add up to at least 1. Only the high 13 bits of n need count. */
  uint32_t rounding_seed;
} PinionEmbeddingStep;

/* A quantised row is its codes, padded to a multiple of 4 bytes, and then two floats: its scale and
 * its offset. Of two 4-bit codes in a byte, the first is the low half. An element is
 * code * scale + offset. A scale has 16 significant bits, so the product is exact, and fusing it
 * with the sum changes nothing. */
#define PINION_QUANTIZED_ROW_BYTES(width, bits) (((((width) * (bits)) + 31) / 32 * 4) + 8)

/* Gathers quantised rows, and turns them into numbers. Since version 1.1. */
typedef struct PinionEmbeddingExpand {
  size_t struct_size;
  PinionType type;   /* of `out` */
  uint32_t bits;     /* 8 or 4 */
  uint64_t width;    /* never 0 */
  const void* table; /* adjacent rows, aligned to 4 bytes */
  uint64_t row_count;

  const int64_t* rows; /* NULL means the first `count` */
  uint64_t count;      /* never 0 */
  float fill;          /* fills rows whose index is negative, or not below row_count */
  void* out;           /* receives `count` adjacent rows */
} PinionEmbeddingExpand;

/* Writes the rows of new ids. Since version 1.2. An element is scale * x + shift, with the product
 * rounded to float, and with the x that embedding_initializer.h gives. Results must be the same to
 * the last bit on every device, so a device whose float arithmetic is not IEEE 754's declines. */
typedef struct PinionEmbeddingInitialize {
  size_t struct_size;
  PinionType type;  /* of `out` */
  uint32_t uniform; /* whether x is uniform in [0, 1), and not standard normal */
  uint64_t width;   /* never 0 */
  uint64_t seed;
  float scale;
  float shift;

  const uint64_t* keys;
  uint64_t count; /* never 0 */
  void* out;      /* receives `count` adjacent rows */
} PinionEmbeddingInitialize;

/* Batches, with which one launch serves many tables. Since version 1.2.
 *
 * `requests` is a host array of `count` host addresses, and `count` is never 0. The requests may
 * run in any order or at once: none reads what another writes. A batch is done or declined whole.
 */

/* Each has `rows` and a `count` above 0, and has neither `out` nor strings. */
typedef struct PinionEmbeddingFinds {
  size_t struct_size;
  const PinionHashLookup* const* requests;
  uint64_t count;
} PinionEmbeddingFinds;

/* All have one type, and each has scratch of its own. */
typedef struct PinionEmbeddingPools {
  size_t struct_size;
  const PinionEmbeddingPool* const* requests;
  uint64_t count;
  /* Unless this is 0, it is the number of elements from one row of each `out` to the next. The
   * results can thus stand side by side in one matrix. */
  uint64_t out_stride;
} PinionEmbeddingPools;

/* All have one type and one rule. */
typedef struct PinionEmbeddingSteps {
  size_t struct_size;
  const PinionEmbeddingStep* const* requests;
  uint64_t count;
} PinionEmbeddingSteps;

typedef struct PinionEmbeddingExtension {
  size_t struct_size;

  /* Each may be NULL, or decline a call by returning PINION_UNSUPPORTED, as it must for a type, a
   * rule or a number of bits that it does not know. Pinion then moves the rows in use to the host,
   * and works there. */
  PinionStatus (*pool)(int32_t device, PinionStream* stream, const PinionEmbeddingPool* pool);
  PinionStatus (*step)(int32_t device, PinionStream* stream, const PinionEmbeddingStep* step);
  PinionStatus (*expand)(int32_t device, PinionStream* stream, const PinionEmbeddingExpand* expand);
  PinionStatus (*initialize)(int32_t device, PinionStream* stream,
                             const PinionEmbeddingInitialize* initialize);

  /* These may be NULL or decline too. Pinion then makes a call for each request: of the hash
   * extension's lookup(), of pool() or of step(). */
  PinionStatus (*find_many)(int32_t device, PinionStream* stream,
                            const PinionEmbeddingFinds* finds);
  PinionStatus (*pool_many)(int32_t device, PinionStream* stream,
                            const PinionEmbeddingPools* pools);
  PinionStatus (*step_many)(int32_t device, PinionStream* stream,
                            const PinionEmbeddingSteps* steps);
} PinionEmbeddingExtension;

#ifdef __cplusplus
}
#endif

#endif /* PINION_EMBEDDING_EXTENSION_H */
