/* Pinion for any language with a foreign function interface. It is in libpinion_torch.so, which
 * needs the minor version of LibTorch that it was built against.
 *
 * - Errors. A call that fails returns one of driver.h's statuses, changes nothing, and leaves a
 *   message for pinion_last_error(). No exception crosses this interface.
 * - Threads. Any function may be called from several threads at once, with the same handle too,
 *   until that is freed.
 * - Memory. Arrays are in host memory, aligned for their elements, and needed during the call only.
 *   An array of no elements may be NULL.
 */
#ifndef PINION_C_API_H
#define PINION_C_API_H

#include <pinion/driver.h>
#include <pinion/export.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* This release, as MAJOR.MINOR.PATCH. */
PINION_API const char* pinion_version(void);

/* The message of the calling thread's last failed call. Valid until that thread's next failure. */
PINION_API const char* pinion_last_error(void);

/* Makes Pinion the process's accelerator. `driver` is a built-in name, a path, or NULL for "host".
 * The options are "name", "devices", "device_memory_limit", "pinned_memory_limit", "strict_lock"
 * ("true" or "false"), and the driver's own. A second call with the same arguments does nothing;
 * with others it fails. Of the functions below, only pinion_table_to() needs this. */
PINION_API PinionStatus pinion_register(const char* driver, const PinionOption* options,
                                        size_t option_count);

/* Pinned memory. After pinion_register(), LibTorch sees a tensor on it as pinned. */

typedef struct PinionPinned PinionPinned;

/* Uninitialised memory from the pinned pool, valid until the handle is freed. */
PINION_API PinionStatus pinion_pinned_allocate(size_t bytes, void** address, PinionPinned** pinned);
/* Pins the caller's memory in place. The memory must outlive the handle. `bytes` must not be 0. */
PINION_API PinionStatus pinion_pinned_register(void* address, size_t bytes, PinionPinned** pinned);
/* Copies that are still queued on the memory finish safely. NULL is ignored. */
PINION_API void pinion_pinned_free(PinionPinned* pinned);
/* 1 if Pinion has pinned the byte at this address, and else 0. */
PINION_API int32_t pinion_is_pinned(const void* address);

/* Tables. Arguments and results are in host memory, whichever device a table is on.
 * Keys and queries are `count` elements of `key_type`:
 *
 *   "int64", "uint64", "float32", ...  Any of PyTorch's dtypes up to 8 bytes. Numbers compare by
 *                                      value, so a query may have another dtype than the table.
 *   "str" (UTF-8), "bytes"             Strings side by side. String i ends at byte ends[i].
 *   "uuid"                             16 bytes each.
 *   "datetime64[ns]", "timedelta64[s]" int64 ticks in any of NumPy's units from W to as. A query
 *                                      must have the table's unit.
 *
 * `ends` is read for strings only. */

typedef struct PinionTable PinionTable;

/* Key i gets row i; a duplicate key is an error. Unless `value_type` is NULL it names a dtype, and
 * `values` holds `width` elements for each key. Keys and values are copied. */
PINION_API PinionStatus pinion_table_build(const char* key_type, const void* keys,
                                           const int64_t* ends, size_t count,
                                           const char* value_type, const void* values, size_t width,
                                           PinionTable** table);
/* NULL is ignored. */
PINION_API void pinion_table_free(PinionTable* table);

/* Any output pointer may be NULL, and is then skipped. The strings live as long as the table. A
 * table without values has a `value_type` of NULL and a `width` of 0. */
PINION_API PinionStatus pinion_table_describe(const PinionTable* table, size_t* count,
                                              const char** key_type, const char** value_type,
                                              size_t* width);

/* Writes each key's row, or -1 for a missing key. */
PINION_API PinionStatus pinion_table_find(const PinionTable* table, const char* key_type,
                                          const void* keys, const int64_t* ends, size_t count,
                                          int64_t* rows);
/* Writes each key's values to `out`, whose size is `out_bytes`. A missing key's values all equal
 * the single element at `fill`. If `fill` is NULL they are NaN or -1, or for bool and unsigned
 * values the call fails. */
PINION_API PinionStatus pinion_table_get(const PinionTable* table, const char* key_type,
                                         const void* keys, const int64_t* ends, size_t count,
                                         const void* fill, void* out, size_t out_bytes);

/* A table without values is a map, which can grow. This writes each key's row, and gives new keys
 * the next rows. Duplicates are fine. `rows` may be NULL. */
PINION_API PinionStatus pinion_table_insert(PinionTable* table, const char* key_type,
                                            const void* keys, const int64_t* ends, size_t count,
                                            int64_t* rows);
/* Removes keys from a map. Other keys keep their rows. Unless `erased` is NULL, it receives 1 for
 * each key that was there, and else 0. */
PINION_API PinionStatus pinion_table_erase(PinionTable* table, const char* key_type,
                                           const void* keys, const int64_t* ends, size_t count,
                                           uint8_t* erased);

/* Makes a copy on a device such as "cpu", "pinion" or "pinion:1". Its lookups run there. */
PINION_API PinionStatus pinion_table_to(const PinionTable* table, const char* device,
                                        PinionTable** copy);
/* Makes a table that stores 8 or 4 bits for each of this one's floats. Its lookups give floats. */
PINION_API PinionStatus pinion_table_quantize(const PinionTable* table, int32_t bits,
                                              PinionTable** quantized);

/* The file is that of torch.save() for a HashTensor, or without values for a HashMap. The table
 * must not be quantised. It is loaded on the CPU. */
PINION_API PinionStatus pinion_table_save(const PinionTable* table, const char* path);
PINION_API PinionStatus pinion_table_load(const char* path, PinionTable** table);

/* The file is safetensors, as from Python's save_file(). Loading maps it, and rebuilds nothing. If
 * `verify` is 0 only its header is read and checked, and otherwise all of it. */
PINION_API PinionStatus pinion_table_save_file(const PinionTable* table, const char* path);
PINION_API PinionStatus pinion_table_load_file(const char* path, int32_t verify,
                                               PinionTable** table);

#ifdef __cplusplus
}
#endif

#endif /* PINION_C_API_H */
