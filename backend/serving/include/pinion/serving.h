/* Serves what pinion.serving.Publisher has published, and the files of save_file(). It is in
 * libpinion_serving.so, which needs only the C and C++ runtimes.
 *
 * - Errors. A call that fails returns one of driver.h's statuses, and leaves a message for
 *   pinion_serving_last_error(). It changes no reader, but may have written to its `out`.
 * - Threads. Any function may be called from several threads at once, with the same handle too,
 *   until that is freed. Each works on the calling thread alone, and none waits for a refresh.
 * - Memory. Arrays are aligned for their elements, and needed during the call only. An array of no
 *   elements may be NULL.
 */
#ifndef PINION_SERVING_H
#define PINION_SERVING_H

#include <pinion/driver.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

/* The message of the calling thread's last failed call. Valid until that thread's next failure. */
const char* pinion_serving_last_error(void);

typedef struct PinionReader PinionReader;

/* Opens a publisher's folder at its newest complete version, or at version 0 if it has none yet.
 * A file from save_file() opens as version 1, with one table whose name is "". */
PinionStatus pinion_reader_open(const char* path, PinionReader** reader);
/* Its snapshots stay valid. NULL is ignored. */
void pinion_reader_free(PinionReader* reader);

/* Moves to the newest complete version. A file that is missing or cut short is waited for. The call
 * fails if a damaged or foreign file keeps it from moving at all. Either output may be NULL. They
 * receive the reader's version, and the newest of which the folder has any file. */
PinionStatus pinion_reader_refresh(PinionReader* reader, int64_t* version, int64_t* newest);

/* One version of all tables. It keeps that version's memory until it is freed, so take one for each
 * request. */
typedef struct PinionSnapshot PinionSnapshot;

PinionStatus pinion_reader_snapshot(const PinionReader* reader, PinionSnapshot** snapshot);
/* NULL is ignored. */
void pinion_snapshot_free(PinionSnapshot* snapshot);

int64_t pinion_snapshot_version(const PinionSnapshot* snapshot);
/* The name of each table in turn, and then NULL. Strings live as long as the snapshot. */
const char* pinion_snapshot_name(const PinionSnapshot* snapshot, size_t index);

/* Any output may be NULL. `key_type` is as below, and `value_type` is a dtype such as "float32", or
 * NULL for a saved HashMap. A result has `width` such elements in `row_bytes`. */
PinionStatus pinion_snapshot_describe(const PinionSnapshot* snapshot, const char* table,
                                      size_t* count, const char** key_type, const char** value_type,
                                      size_t* width, size_t* row_bytes);

/* `count` ids of one `type`:
 *
 *   "int64", "uint32", "float32", ...  Also "bool", "bfloat16" and "complex64". Numbers compare by
 *                                      value, so they may have another dtype than the table.
 *   "str" (UTF-8), "bytes"             Strings side by side. String i ends at byte ends[i].
 *   "uuid"                             16 bytes each.
 *   "datetime64[ns]", "timedelta64[s]" int64 ticks in any of NumPy's units from W to as. */
typedef struct PinionIds {
  const char* type;
  const void* items;
  const int64_t* ends; /* read for strings only */
  size_t count;        /* at most 4,294,967,295 */
} PinionIds;

/* Writes -1 for each id that has no row. For the others it writes their rows in a file from
 * save_file(), and otherwise any number that is not negative. */
PinionStatus pinion_snapshot_find(const PinionSnapshot* snapshot, const char* table,
                                  const PinionIds* ids, int64_t* rows);

/* Writes each id's row to `out`, or zeros. `out_bytes` must be exactly the size of those rows. */
PinionStatus pinion_snapshot_lookup(const PinionSnapshot* snapshot, const char* table,
                                    const PinionIds* ids, void* out, size_t out_bytes);

typedef struct PinionBags {
  const int64_t* offsets; /* count + 1 of them, from 0 to the number of ids */
  size_t count;           /* at most 4,294,967,295 */
  const void* weights;    /* or NULL; for each id a float, or for "float64" rows a double */
  const char* mode;       /* "sum" or "mean"; or NULL for that of the published bag */
} PinionBags;

/* Writes a row for each bag. An id without a row adds nothing, and does not count in a mean. */
PinionStatus pinion_snapshot_pool(const PinionSnapshot* snapshot, const char* table,
                                  const PinionIds* ids, const PinionBags* bags, void* out,
                                  size_t out_bytes);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif /* PINION_SERVING_H */
