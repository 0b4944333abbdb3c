/* The extension of a driver whose device i is the CUDA runtime's device i. CUDA can then address
 * its memory, its pinned memory is CUDA-pinned, and Pinion runs PyTorch's CUDA kernels on both. The
 * rules of driver.h apply.
 */
#ifndef PINION_CUDA_EXTENSION_H
#define PINION_CUDA_EXTENSION_H

#include "driver.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The name to give to get_extension(). */
#define PINION_CUDA_EXTENSION "pinion.cuda"

typedef struct PinionCudaExtension {
  size_t struct_size;

  /* The driver's handle for a cudaStream_t that it does not own, where NULL is the default stream.
   * The handle is not NULL, and is never destroyed. */
  PinionStream* (*borrow_stream)(void* native);
  /* The address at which the device's kernels can read a range of host memory, whoever pinned it.
   * PINION_UNSUPPORTED if they cannot read it. */
  PinionStatus (*map_pinned)(int32_t device, const void* host, size_t bytes, const void** address);
} PinionCudaExtension;

#ifdef __cplusplus
}
#endif

#endif /* PINION_CUDA_EXTENSION_H */
