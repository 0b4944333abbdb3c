/* The optional driver extension that builds and queries hash tables on the device.
 *
 * A table is 64-byte lines in the layout of hash_layout.h, the same on every device. It
 * maps 64-bit keys, called words, to rows. A number's word is its value; a string's is its hash.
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

/* Concatenated strings. String i ends at ends[i], and starts where the one before it ends. */
typedef struct PinionHashText {
  const int64_t* ends; /* may be damaged: read nothing beyond byte_count bytes */
  const uint8_t* bytes;
  uint64_t byte_count;
} PinionHashText;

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

  /* Unless `ends` is NULL, a slot matches only if its row's string equals the query's. Several
   * slots may then hold one word. */
  PinionHashText key_text; /* row_count strings */
  PinionHashText query_text;
} PinionHashLookup;

/* Words and their rows, to add to a table or to take out of it. `count` is never 0. */
typedef struct PinionHashUpdate {
  size_t struct_size;
  void* table;
  uint64_t bucket_count;
  const uint64_t* keys;
  const int64_t* rows; /* for append() NULL means the last `count` rows before `row_end` */
  uint64_t count;
  uint64_t row_end; /* append() stores this as the header's `rows` */
} PinionHashUpdate;

typedef struct PinionHashRehash {
  size_t struct_size;
  void* table; /* uninitialised; room for a header and bucket_count buckets */
  uint64_t bucket_count;
  const void* from;
  uint64_t from_bucket_count; /* at most bucket_count */
} PinionHashRehash;

typedef struct PinionHashExtension {
  size_t struct_size;
  uint32_t layout_version; /* an extension for another layout is ignored */

  /* Pinion has a default for any of these that is NULL or returns PINION_UNSUPPORTED. */

  /* Synchronous. Sets `*duplicate`, a host address, to the position of the first duplicate key, or
   * to -1. A duplicate key keeps its first row. */
  PinionStatus (*build)(int32_t device, PinionStream* stream, const PinionHashBuild* build,
                        int64_t* duplicate);
  PinionStatus (*lookup)(int32_t device, PinionStream* stream, const PinionHashLookup* lookup);

  /* append() and erase() update the header's counts. A lookup on another stream may run during
   * them, and must find a key's correct row or none. A call that fails changes nothing. */

  /* Adds every word, without looking for it first. The table has capacity for them, and no row is
   * below the header's `rows`. Since version 1.2, a row may be below that if the words are distinct
   * and no lookup runs meanwhile: an embedding gives an evicted key's row to a new key. */
  PinionStatus (*append)(int32_t device, PinionStream* stream, const PinionHashUpdate* update);
  /* Erases each slot that matches a (word, row) pair. Pairs may repeat; a negative row is
   * skipped. */
  PinionStatus (*erase)(int32_t device, PinionStream* stream, const PinionHashUpdate* update);

  /* Makes a table with the header and the live slots of another. */
  PinionStatus (*rehash)(int32_t device, PinionStream* stream, const PinionHashRehash* rehash);
} PinionHashExtension;

#ifdef __cplusplus
}
#endif

#endif /* PINION_HASH_EXTENSION_H */
