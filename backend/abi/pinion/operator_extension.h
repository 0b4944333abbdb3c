/* The optional driver extension that runs ATen operators on the device. Since version 1.1.
 *
 * A driver lists the operators that it has. Pinion checks a call's shapes, allocates its results,
 * and gives the kernel plain descriptions. One kernel serves the plain, in-place and out= forms.
 * Every description is valid during the call only. The rules of driver.h apply.
 *
 * What Pinion does before it calls a kernel:
 * - No tensor argument is empty, and not all results are.
 * - Tensor arguments have the call's type, except that `condition` and `mask` are BOOL, that
 *   `index`, `indices` and nll_loss's `target` are INT64, and that `pivots` and `weights` keep
 *   their types. A Scalar fits the call's type, and is a REAL if that is floating, else an INTEGER.
 * - An argument named `dim` is not negative.
 * - Elementwise operators. Every tensor has the result's sizes, and dimensions are merged where
 *   they can be, so that dense tensors have rank 1. The call's type is the promoted one. The result
 *   has that type too, or is BOOL for a predicate.
 * - Reductions, which are the operators with `keepdim`. Results have the input's rank, and size 1
 *   in each reduced dimension, as if `keepdim` were true.
 * - An operator with a `dtype` argument, and cat, get their inputs in the result's type. cat gets
 *   no empty input.
 * - `self` of addmm, addmv and baddbmm has the result's sizes. The two tensors of mse_loss and
 *   smooth_l1_loss have equal sizes. So do the indices of index.Tensor, and no index is a mask.
 * - A call in FLOAT16 or BFLOAT16 that a kernel does not take may be converted to FLOAT32.
 *
 * For the operators that can be listed since 1.3:
 * - A gradient that `output_mask` does not ask for is a result with no address, and a count of 0.
 * - A norm's weight, bias and statistics, and their gradients, are FLOAT32 in a call in FLOAT16 or
 *   BFLOAT16. So are attention's `attn_mask` and `logsumexp`. An empty statistic is NONE.
 * - Attention's mask has the sizes of the scores. The key and the value may have fewer heads than
 *   the query, and then each serves that many adjacent heads of the query.
 * - Convolution's `stride`, `padding`, `dilation` and `output_padding` have an entry for each
 *   spatial dimension.
 * - index_put gets its indices as index.Tensor does, and values with the sizes of self[indices].
 *   Its result is `self`.
 * - The kernel itself updates batch norm's running statistics in training. The fused Adam steps and
 *   the unscaling of gradients have no results, and update their arguments. Their `state_steps`,
 *   `grad_scale`, `found_inf` and `inv_scale` are FLOAT32, and `lr` is that or a REAL.
 * - An operator whose shapes come from its `meta` kernel works in its first tensor's type. Unless
 * it is elementwise or has a `dtype`, its other tensors keep theirs, which the kernel must check.
 * - A random operator's `generator` is NONE. The call has a seed and an offset instead.
 *
 * A result overlaps no argument, unless it is the very same tensor as the first one (the in-place
 * form) or as any argument of an elementwise operator. Otherwise it is uninitialised.
 *
 * Pinion does not read the device's memory. So a kernel that takes indices must check them, and
 * decline the call if one is out of range. The CPU's kernel then raises the error.
 */
#ifndef PINION_OPERATOR_EXTENSION_H
#define PINION_OPERATOR_EXTENSION_H

#include "driver.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The name to give to get_extension(). */
#define PINION_OPERATOR_EXTENSION "pinion.operators"

/* This struct and the next two are used in arrays, so they never grow. */
typedef struct PinionTensor {
  void* address; /* of the first element, on the device; aligned only to an element */
  PinionType type;
  uint32_t rank;
  uint64_t count; /* the product of the sizes */
  uint64_t sizes[PINION_MAX_RANK];
  uint64_t strides[PINION_MAX_RANK]; /* in elements; 0 repeats an element of an argument */
} PinionTensor;

typedef int32_t PinionValueKind;
enum {
  PINION_VALUE_NONE = 0,    /* an optional argument that was left out */
  PINION_VALUE_TENSOR = 1,  /* `tensor` */
  PINION_VALUE_INTEGER = 2, /* `integer`, and `real` too. Also a bool, and a dtype's PinionType */
  PINION_VALUE_REAL = 3,    /* `real` */
  PINION_VALUE_TEXT = 4,    /* `text` */
  PINION_VALUE_LIST = 5     /* `count` values at `items` */
};

typedef struct PinionValue {
  PinionValueKind kind;
  const PinionTensor* tensor;
  int64_t integer;
  double real;
  const char* text;
  const struct PinionValue* items;
  size_t count;
} PinionValue;

/* Bits of PinionOperator.flags. Each saves Pinion a copy, and asks more of the kernel. */
enum {
  /* Tensors may have any strides. Without this all are contiguous. */
  PINION_OPERATOR_STRIDED = 1,
  /* An elementwise operator's tensor argument may come as an INTEGER or a REAL, as in `x * 2`. */
  PINION_OPERATOR_NUMBERS = 2
};

/* Bits of PinionCall.flags. */
enum { PINION_CALL_DETERMINISTIC = 1 /* give the same bits on every run, or decline */ };

typedef struct PinionCall {
  size_t struct_size;
  const void* data; /* the PinionOperator's */
  uint32_t flags;
  /* The type that the call works in: that of its tensor arguments, or the result's if it has
   * none. It is among the PinionOperator's types. */
  PinionType type;
  const PinionValue* arguments; /* in the order of the plain form's schema, with its defaults */
  size_t argument_count;
  const PinionTensor* results;
  size_t result_count;
  /* Returns uninitialised device memory for the work that this call queues, or NULL if none is
   * available. Pinion frees it. */
  void* (*scratch)(const struct PinionCall* call, size_t bytes);
  /* Since 1.3, for a random operator. Its numbers must depend on nothing else. The call owns the
   * counters from `offset` on, one for each element of its first result, of a generator such as
   * Philox whose key is `seed`. */
  uint64_t seed;
  uint64_t offset;
} PinionCall;

#define PINION_TYPE_BIT(type) (1U << (unsigned)(type))

typedef struct PinionOperator {
  /* The name of any form, as fallback_counts() gives it: "aten::add.Tensor", "aten::add_.Tensor" or
   * "aten::add.out". The manual says which can be listed. */
  const char* name;
  uint32_t types; /* the PINION_TYPE_BIT of each type that the kernel takes */
  uint32_t flags;
  /* Queues the work. It may decline a call, before it has written to a result, by returning
   * PINION_UNSUPPORTED. Pinion then runs the call as if the operator were not listed. */
  PinionStatus (*kernel)(int32_t device, PinionStream* stream, const PinionCall* call);
  const void* data; /* for the kernel's own use */
} PinionOperator;

typedef struct PinionOperatorExtension {
  size_t struct_size;
  const PinionOperator* operators; /* read after open(), and valid for the life of the process */
  size_t count;
} PinionOperatorExtension;

#ifdef __cplusplus
}
#endif

#endif /* PINION_OPERATOR_EXTENSION_H */
