// The start of every program. The driver defines IS_CPU and HAS_DOUBLES as 0 or 1.
// get_local_size(0) is a power of two.

#if HAS_DOUBLES
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

// A device address reaches a kernel as two parameters: a buffer, and an offset in bytes.
#define BUFFER(name) global uchar *name##_buffer, ulong name##_offset
#define AT(type, name) ((global type*)(name##_buffer + name##_offset))
#define IS_NULL(name) (name##_buffer == 0)

// Shares the indices below `count` among a launch's work-items.
#define FOR_EACH(i, count) for (ulong i = get_global_id(0); i < (count); i += get_global_size(0))
