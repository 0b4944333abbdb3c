// Kernels that serve many tables in one launch. batch.h is the driver's side.
//
// OpenCL 1.2 has no addresses that a kernel can load. So such a kernel takes 96 buffers, and a job
// names its operands by places: a buffer's number in the high byte, and an offset below it.

#define BY_EIGHT(f, n) \
  f(n, 0) f(n, 1) f(n, 2) f(n, 3) f(n, 4) f(n, 5) f(n, 6) f(n, 7)
#define EACH_BUFFER(f)                                                        \
  BY_EIGHT(f, 0) BY_EIGHT(f, 1) BY_EIGHT(f, 2) BY_EIGHT(f, 3) BY_EIGHT(f, 4)  \
  BY_EIGHT(f, 5) BY_EIGHT(f, 6) BY_EIGHT(f, 7) BY_EIGHT(f, 8) BY_EIGHT(f, 9)  \
  BY_EIGHT(f, 10) BY_EIGHT(f, 11)
#define AS_PARAMETER(high, low) , global uchar *buffer_##high##_##low
#define AS_ARGUMENT(high, low) , buffer_##high##_##low
#define AS_CASE(high, low) \
  case (high * 8) + low:   \
    return buffer_##high##_##low + offset;

typedef ulong Place;

// Any other number stands for NULL.
static global uchar* address_of(Place place EACH_BUFFER(AS_PARAMETER)) {
  const ulong offset = place << 8 >> 8;
  switch (place >> 56) {
    EACH_BUFFER(AS_CASE)
    default:
      return 0;
  }
}

#define PLACED(type, place) ((global type*)address_of(place EACH_BUFFER(AS_ARGUMENT)))

// The first argument has each job's first item, then the number of items, and then the jobs.
#define BATCH const global ulong *starts, ulong job_count EACH_BUFFER(AS_PARAMETER)

// The last of `count` ranges that starts at or before `item`, or else the first.
static ulong owner_of(const global ulong* starts, ulong count, ulong item) {
  ulong owner = 0;
  for (ulong after = count; after - owner > 1;) {
    const ulong middle = (owner + after) / 2;
    if (starts[middle] <= item) {
      owner = middle;
    } else {
      after = middle;
    }
  }
  return owner;
}

// Starts the body of FOR_EACH(any, starts[job_count]), and defines `job` and its `item`.
#define TAKE_JOB(Job, job, item, any)                                 \
  const ulong owner = owner_of(starts, job_count, any);               \
  const Job job = ((const global Job*)(starts + job_count + 1))[owner]; \
  const ulong item = (any) - starts[owner]
