/* How a test controls the `sim` driver. Get it with get_extension(PINION_SIM_EXTENSION). */
#ifndef PINION_SIM_EXTENSION_H
#define PINION_SIM_EXTENSION_H

#include "driver.h"

#ifdef __cplusplus
extern "C" {
#endif

#define PINION_SIM_EXTENSION "pinion.sim"

typedef struct PinionSimCounts {
  size_t struct_size; /* set by the caller */
  uint64_t calls;     /* calls that take a device argument */
  uint64_t injected_failures;
  uint64_t bytes_to_device;
  uint64_t bytes_to_host;
  /* What is live now. */
  uint64_t device_bytes;
  uint64_t pinned_bytes; /* allocated or registered */
  uint64_t events;
  /* Since version 1.2. */
  uint64_t launches; /* kernels and copies */
  uint64_t waits;    /* of the host: for a stream, for an event, or in a call without a stream */
} PinionSimCounts;

typedef struct PinionSimExtension {
  size_t struct_size;
  /* Work given to the stream after hold() does not start until release(). Holds do not nest. */
  void (*hold)(PinionStream* stream);
  void (*release)(PinionStream* stream);
  /* Makes the nth call from now fail with `status` and do nothing; if `persistent`, every later one
   * too. The next call is number 1. An `n` of 0 ends all failing. */
  void (*fail_call)(uint64_t n, int32_t persistent, PinionStatus status);
  void (*get_counts)(PinionSimCounts* counts);
} PinionSimExtension;

#ifdef __cplusplus
}
#endif

#endif /* PINION_SIM_EXTENSION_H */
