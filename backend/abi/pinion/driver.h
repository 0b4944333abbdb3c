/* The C interface between Pinion and an accelerator.
 *
 * A driver is a shared library that exports one function, pinion_driver().
 *
 * - Versions. Fields are only ever appended. Every struct that may grow starts with its size, and
 *   a reader treats what lies beyond that size as zero.
 * - Threads. Any function but open() may be called from several threads at once. No function is
 *   called in a forked child.
 * - Errors. A call that fails returns a status and leaves a message for last_error(). No exception
 *   may leave a driver.
 * - Streams. Work given to a stream runs in order, and may outlive the call. With a NULL stream
 *   the work is ordered against no stream, and is finished when the call returns.
 * - Addresses. Device addresses are unique across devices and can be offset.
 */
#ifndef PINION_DRIVER_H
#define PINION_DRIVER_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PINION_ABI_MAJOR 1
#define PINION_ABI_MINOR 3

/* Every allocation starts at a multiple of this. */
#define PINION_ALIGNMENT 256

typedef int32_t PinionStatus;
enum {
  PINION_OK = 0,
  PINION_ERROR = 1, /* any failure that has no more specific status */
  PINION_INVALID_ARGUMENT = 2,
  PINION_OUT_OF_MEMORY = 3,
  PINION_DEVICE_LOST = 4,
  PINION_UNSUPPORTED = 5
};

typedef int32_t PinionMemoryKind;
enum { PINION_MEMORY_DEVICE = 0, PINION_MEMORY_PINNED = 1 };

typedef int32_t PinionCopyKind;
enum { PINION_COPY_TO_DEVICE = 0, PINION_COPY_TO_HOST = 1, PINION_COPY_ON_DEVICE = 2 };

/* Bits of PinionDeviceInfo.flags. */
enum {
  PINION_DEVICE_CPU_ADDRESSABLE = 1, /* the CPU may dereference device addresses */
  PINION_DEVICE_REGISTERS_BYTES = 2, /* on device 0: register_host() wants bytes, not pages */
  PINION_DEVICE_HAS_NUMA_NODE = 4
};

/* Bits that allocate() reports. */
enum { PINION_ALLOCATION_UNLOCKED = 1 /* pinned memory that works, but may be paged out */ };

/* Bits given to event_create(). */
enum { PINION_EVENT_TIMING = 1 };

typedef struct PinionStream PinionStream;
typedef struct PinionEvent PinionEvent;

/* The application's compute threads, lent to a driver so that it need not start its own. */
typedef struct PinionThreads {
  /* How many tasks can run at once for the calling thread. At least 1. */
  int32_t (*count)(void);
  /* Calls task(context, i) once for each i in [0, tasks), and returns when all have ended. Tasks
   * may run one after another, so they must not wait for each other. */
  void (*run)(int32_t tasks, void (*task)(void* context, int32_t index), void* context);
} PinionThreads;

typedef struct PinionOption {
  const char* name;
  const char* value;
} PinionOption;

typedef struct PinionConfig {
  size_t struct_size;
  int32_t devices;             /* how many devices the user asked for; 0 leaves it to the driver */
  const PinionOption* options; /* the driver's own options, valid during open() only */
  size_t option_count;
  PinionThreads threads; /* valid for the life of the process */
} PinionConfig;

/* The caller zeroes this and sets struct_size; the driver fills in the rest. */
typedef struct PinionDeviceInfo {
  size_t struct_size;
  char name[64];
  uint64_t total_bytes; /* 0 if unknown */
  uint32_t flags;
  int32_t numa_node; /* the host's node nearest to the device, if the flags say that there is one */
} PinionDeviceInfo;

typedef int32_t PinionType;
enum {
  PINION_TYPE_BYTES = 0, /* on both sides or neither: elements are copied as they are */
  PINION_TYPE_BOOL = 1,
  PINION_TYPE_UINT8 = 2,
  PINION_TYPE_INT8 = 3,
  PINION_TYPE_INT16 = 4,
  PINION_TYPE_INT32 = 5,
  PINION_TYPE_INT64 = 6,
  PINION_TYPE_FLOAT16 = 7,
  PINION_TYPE_BFLOAT16 = 8,
  PINION_TYPE_FLOAT32 = 9,
  PINION_TYPE_FLOAT64 = 10
};

#define PINION_MAX_RANK 8

/* One side of a strided copy. */
typedef struct PinionView {
  void* address;
  PinionType type;
  uint32_t element_bytes;
  uint64_t strides[PINION_MAX_RANK]; /* in bytes; 0 repeats an element of the source */
} PinionView;

/* No element is written twice, or both read and written. BYTES elements have 1, 2, 4, 8 or 16
 * bytes. The others convert as in a C cast with IEEE 754 arithmetic:
 * - To BOOL, zero of either sign gives 0, and all else, NaN too, gives 1.
 * - An integer that does not fit another integer type keeps its low bits.
 * - From floating point to an integer, the fraction is dropped. The result is unspecified for NaN,
 *   and for a value that is then out of range.
 * - To floating point, values round to nearest, ties to even, and overflow to infinity. Subnormals
 *   and the sign of zero are kept, and NaN gives any NaN. FLOAT16 and BFLOAT16 may be reached
 *   through FLOAT32, which rounds twice. */
typedef struct PinionStridedCopy {
  size_t struct_size;
  uint32_t rank;
  uint64_t sizes[PINION_MAX_RANK]; /* none is 0 */
  PinionView to;
  PinionView from;
} PinionStridedCopy;

/* Pairs row i of `packed` with row indices[i] of `table`. A negative index skips its row; the
 * others are below row_count. Where a scatter repeats an index, any one of its rows may win. */
typedef struct PinionRows {
  size_t struct_size;
  void* table;
  uint64_t row_count;
  uint64_t row_bytes;
  uint64_t row_stride; /* bytes from one row of `table` to the next */
  const int64_t* indices;
  uint64_t count;
  void* packed; /* `count` adjacent rows */
} PinionRows;

typedef struct PinionDriver {
  size_t struct_size;
  uint32_t abi_major; /* must equal the loader's */
  uint32_t abi_minor; /* may differ from the loader's */
  const char* name;

  /* Required. */

  /* Called before any other function, and again if the application starts over. Refuses an option
   * that it does not know with PINION_INVALID_ARGUMENT. */
  PinionStatus (*open)(const PinionConfig* config, int32_t* device_count);
  PinionStatus (*describe_device)(int32_t device, PinionDeviceInfo* info);
  /* `bytes` is never 0, and `*flags` is 0 on entry. Pinned memory serves every device. Pinion
   * caches what it gets, so this may be slow. */
  PinionStatus (*allocate)(int32_t device, PinionMemoryKind kind, size_t bytes, void** address,
                           uint32_t* flags);
  /* Gets the arguments and result of one allocate() call, after all work on it has finished. */
  PinionStatus (*deallocate)(int32_t device, PinionMemoryKind kind, size_t bytes, void* address);
  /* `bytes` is never 0, and the ranges do not overlap. With a stream, the host side is pinned
   * memory. */
  PinionStatus (*copy)(int32_t device, PinionStream* stream, PinionCopyKind kind, void* to,
                       const void* from, size_t bytes);
  /* Why the calling thread's last failed call failed. Valid until that thread's next call. */
  const char* (*last_error)(void);
  /* The named extension's table, valid for the life of the process, or NULL. */
  const void* (*get_extension)(const char* name);

  /* Asynchronous: all or none. Without them every stream is NULL. */

  PinionStatus (*stream_create)(int32_t device, PinionStream** stream);
  /* Finishes the stream's work first. Events that were recorded on it stay valid. */
  PinionStatus (*stream_destroy)(int32_t device, PinionStream* stream);
  /* Sets `*done` to 1 if all work given so far has finished, else to 0. Never blocks. */
  PinionStatus (*stream_query)(int32_t device, PinionStream* stream, int32_t* done);
  PinionStatus (*stream_synchronize)(int32_t device, PinionStream* stream);
  /* Holds back later work until the event's latest record, as of this call, is reached. The event
   * may belong to another device. Never blocks. */
  PinionStatus (*stream_wait_event)(int32_t device, PinionStream* stream, PinionEvent* event);
  /* An event that was never recorded counts as reached. */
  PinionStatus (*event_create)(int32_t device, uint32_t flags, PinionEvent** event);
  /* Never blocks, and does not disturb a stream that waits for the event. */
  PinionStatus (*event_destroy)(int32_t device, PinionEvent* event);
  /* Marks the end of the work given to the stream so far, replacing an earlier mark. */
  PinionStatus (*event_record)(int32_t device, PinionEvent* event, PinionStream* stream);
  PinionStatus (*event_query)(int32_t device, PinionEvent* event, int32_t* done);
  PinionStatus (*event_synchronize)(int32_t device, PinionEvent* event);

  /* Optional. Pinion has a default for each, which it uses if the function is NULL or returns
   * PINION_UNSUPPORTED. Structs and patterns are valid during the call only. The addresses in them
   * are the device's, and no size or count is 0. */

  /* The time between two reached PINION_EVENT_TIMING events. Default: timing is an error. */
  PinionStatus (*event_elapsed)(int32_t device, PinionEvent* start, PinionEvent* end,
                                double* milliseconds);
  /* Byte i becomes pattern[i % 16]. Default: copies. */
  PinionStatus (*fill)(int32_t device, PinionStream* stream, void* to, size_t bytes,
                       const uint8_t pattern[16]);
  /* Default: the CPU does it on a host copy. */
  PinionStatus (*copy_strided)(int32_t device, PinionStream* stream, const PinionStridedCopy* copy);
  /* From the table to the packed rows, and back. Default: a copy for each run of rows. */
  PinionStatus (*gather_rows)(int32_t device, PinionStream* stream, const PinionRows* rows);
  PinionStatus (*scatter_rows)(int32_t device, PinionStream* stream, const PinionRows* rows);
  /* Both or neither. Makes whole pages of the application's memory pinned, for every device, and
   * reports flags as allocate() does. Ranges never overlap, but a copy may span adjacent ones. Each
   * is unregistered as it was registered. Default, only where they are NULL: mlock(), and such
   * memory is never given to a stream. */
  PinionStatus (*register_host)(int32_t device, void* address, size_t bytes, uint32_t* flags);
  PinionStatus (*unregister_host)(int32_t device, void* address, size_t bytes);
  /* If a host thread runs the stream's work, restricts later work to these cores. A count of 0
   * lifts the restriction. Unavailable cores are not an error. Default: nothing. */
  PinionStatus (*stream_place)(int32_t device, PinionStream* stream, const int32_t* cores,
                               size_t count);
} PinionDriver;

/* The driver's one export. The table is valid for the life of the process. */
__attribute__((visibility("default"))) const PinionDriver* pinion_driver(void);

#ifdef __cplusplus
}
#endif

#endif /* PINION_DRIVER_H */
