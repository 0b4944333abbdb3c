// Bare OpenCL, for opencl.py. Every function works on the queue that it is given.
//
// This library is loaded before the driver, and stands in front of two of OpenCL's functions. That
// lets it note one of the driver's launches, and repeat it with the same kernel and arguments.
#include <CL/cl.h>
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

struct Launch {
  bool noting = false;
  cl_kernel kernel = nullptr;
  std::vector<std::vector<char>> arguments;
  size_t items = 0;
  size_t group = 0;
} noted;

const auto kSetArgument =
    reinterpret_cast<decltype(&clSetKernelArg)>(dlsym(RTLD_NEXT, "clSetKernelArg"));
const auto kEnqueue =
    reinterpret_cast<decltype(&clEnqueueNDRangeKernel)>(dlsym(RTLD_NEXT, "clEnqueueNDRangeKernel"));

void check(cl_int error) {
  if (error != CL_SUCCESS) {
    (void)std::fprintf(stderr, "bare OpenCL failed with error %d\n", error);
    std::_Exit(1);
  }
}

template <class Function, class... Arguments>
auto create(Function* function, Arguments... arguments) {
  cl_int error = CL_SUCCESS;
  auto* object = function(arguments..., &error);
  check(error);
  return object;
}

cl_context context_of(cl_command_queue queue) {
  cl_context context = nullptr;
  check(clGetCommandQueueInfo(queue, CL_QUEUE_CONTEXT, sizeof(cl_context),
                              static_cast<void*>(&context), nullptr));
  return context;
}

// One read of a random cache line for each query. A CPU prefetches, as the driver's lookup does.
constexpr const char* kRandomReads = R"(
ulong line_of(ulong query, ulong lines) { return 8 * mul_hi(query * 0x9E3779B97F4A7C15UL, lines); }

kernel void random_reads(const global ulong* table, ulong lines, const global ulong* queries,
                         ulong count, global ulong* out) {
  const ulong i = get_global_id(0);
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
  __builtin_prefetch((const void*)(size_t)(table + line_of(queries[min(i + 16, count - 1)], lines)));
#endif
  out[i] = table[line_of(queries[i], lines)];
})";

}  // namespace

EXPORT cl_int clSetKernelArg(cl_kernel kernel, cl_uint index, size_t bytes, const void* value) {
  if (noted.noting) {
    noted.arguments.resize(index + 1);
    const auto* start = static_cast<const char*>(value);
    noted.arguments[index].assign(start, start + bytes);
  }
  return kSetArgument(kernel, index, bytes, value);
}

EXPORT cl_int clEnqueueNDRangeKernel(cl_command_queue queue, cl_kernel kernel, cl_uint rank,
                                     const size_t* offsets, const size_t* items,
                                     const size_t* group, cl_uint wait_count, const cl_event* waits,
                                     cl_event* event) {
  if (noted.noting) {
    noted.noting = false;
    noted.kernel = kernel;
    noted.items = *items;
    noted.group = *group;
  }
  return kEnqueue(queue, kernel, rank, offsets, items, group, wait_count, waits, event);
}

EXPORT void note_next_launch() {
  noted.noting = true;
}

EXPORT void repeat_launch(cl_command_queue queue, int64_t times) {
  for (int64_t turn = 0; turn < times; ++turn) {
    for (cl_uint i = 0; i < noted.arguments.size(); ++i) {
      check(kSetArgument(noted.kernel, i, noted.arguments[i].size(), noted.arguments[i].data()));
    }
    check(
        kEnqueue(queue, noted.kernel, 1, nullptr, &noted.items, &noted.group, 0, nullptr, nullptr));
  }
}

// Later work on the queue does not start before release().
EXPORT cl_event hold(cl_command_queue queue) {
  cl_event gate = create(clCreateUserEvent, context_of(queue));
  check(clEnqueueBarrierWithWaitList(queue, 1, &gate, nullptr));
  return gate;
}

EXPORT void release(cl_event gate) {
  check(clSetUserEventStatus(gate, CL_COMPLETE));
  check(clReleaseEvent(gate));
}

EXPORT cl_mem buffer_of(cl_command_queue queue, void* contents, size_t bytes) {
  cl_mem buffer = create(clCreateBuffer, context_of(queue), CL_MEM_READ_WRITE, bytes, nullptr);
  check(clEnqueueWriteBuffer(queue, buffer, CL_TRUE, 0, bytes, contents, 0, nullptr, nullptr));
  return buffer;
}

EXPORT void* pinned(cl_command_queue queue, size_t bytes) {
  cl_mem buffer = create(clCreateBuffer, context_of(queue), CL_MEM_ALLOC_HOST_PTR, bytes, nullptr);
  return create(clEnqueueMapBuffer, queue, buffer, CL_TRUE, CL_MAP_READ | CL_MAP_WRITE, 0, bytes, 0,
                nullptr, nullptr);
}

EXPORT void upload(cl_command_queue queue, cl_mem to, const void* from, size_t bytes) {
  check(clEnqueueWriteBuffer(queue, to, CL_FALSE, 0, bytes, from, 0, nullptr, nullptr));
}

EXPORT void download(cl_command_queue queue, void* to, cl_mem from, size_t bytes) {
  check(clEnqueueReadBuffer(queue, from, CL_FALSE, 0, bytes, to, 0, nullptr, nullptr));
}

EXPORT void copy(cl_command_queue queue, cl_mem to, cl_mem from, size_t bytes) {
  check(clEnqueueCopyBuffer(queue, from, to, 0, 0, bytes, 0, nullptr, nullptr));
}

// `count` is a multiple of 256.
EXPORT void random_reads(cl_command_queue queue, cl_mem table, size_t lines, cl_mem queries,
                         size_t count, cl_mem out) {
  static cl_kernel kernel = [&] {
    const char* source = kRandomReads;
    cl_program program = create(clCreateProgramWithSource, context_of(queue), 1, &source, nullptr);
    check(clBuildProgram(program, 0, nullptr, "", nullptr, nullptr));
    return create(clCreateKernel, program, "random_reads");
  }();
  cl_uint index = 0;
  [&](auto... values) {  // each has 8 bytes
    (check(kSetArgument(kernel, index++, 8, static_cast<const void*>(&values))), ...);
  }(table, lines, queries, count, out);
  const size_t group = 256;
  check(kEnqueue(queue, kernel, 1, nullptr, &count, &group, 0, nullptr, nullptr));
}
