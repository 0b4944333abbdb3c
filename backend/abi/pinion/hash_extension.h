/* The optional driver extension that builds and queries hash tables on the device.
 *
 * A table is 64-byte lines in the layout of backend/hash/layout.h, the same on every device.
 * Pointers are device addresses unless a comment says otherwise. The structs themselves are valid
 * during the call only. The rules of driver.h apply.
 */
#ifndef PINION_HASH_EXTENSION_H
#define PINION_HASH_EXTENSION_H

#include "driver.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The name to give to get_extension(). */
#define PINION_HASH_EXTENSION "pinion.hash"

#define PINION_HASH_LAYOUT_VERSION 1

typedef struct PinionHashBuild {
  size_t struct_size;
  void* table; /* uninitialised; room for a header and bucket_count buckets */
  uint64_t bucket_count;
  uint64_t seed;
  const uint64_t* keys; /* key i gets row i */
  uint64_t count;
} PinionHashBuild;

typedef struct PinionHashLookup {
  size_t struct_size;
  const void* table; /* may be damaged: read nothing beyond bucket_count buckets */
  uint64_t bucket_count;
  uint64_t row_count; /* a stored row that is not below this counts as a miss */
  const uint64_t* queries;
  const uint8_t* valid; /* or NULL; a query whose byte is 0 misses */
  uint64_t count;
  int64_t* rows; /* or NULL; receives each query's row, -1 for a miss */

  /* The fused gather, unless `out` is NULL. */
  void* out; /* receives `count` adjacent rows */
  const void* values;
  uint64_t row_bytes;
  uint64_t row_stride; /* bytes from one row of `values` to the next */
  uint8_t fill[16];    /* a missing row's elements, repeated to 16 bytes */
} PinionHashLookup;

typedef struct PinionHashExtension {
  size_t struct_size;
  uint32_t layout_version; /* an extension for another layout is ignored */

  /* Is finished when it returns. Sets `*duplicate`, a host address, to the first position whose
   * key also stands earlier, or to -1. A repeated key keeps its first row. */
  PinionStatus (*build)(int32_t device, PinionStream* stream, const PinionHashBuild* build,
                        int64_t* duplicate);
  PinionStatus (*lookup)(int32_t device, PinionStream* stream, const PinionHashLookup* lookup);
} PinionHashExtension;

#ifdef __cplusplus
}
#endif

#endif /* PINION_HASH_EXTENSION_H */
