// Counts the launches and the waits of an `opencl` driver that is loaded after it, and keeps the
// programs that it builds.
#include <CL/cl.h>
#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

namespace {

std::atomic<uint64_t> queued = 0;
std::atomic<uint64_t> waits = 0;
std::vector<std::string> programs;  // for a test that has one thread

template <class Function>
Function* next(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage): Python's tests call these.
extern "C" uint64_t launches() {
  return queued;
}

extern "C" uint64_t host_waits() {
  return waits;
}

// The compiler's options, and from the next line on the source. NULL past the last program.
extern "C" const char* built_program(uint64_t index) {
  return index < programs.size() ? programs[index].c_str() : nullptr;
}
// NOLINTEND(misc-use-internal-linkage)

#define FORWARD(name, ...) return next<decltype(name)>(#name)(__VA_ARGS__)

cl_int clBuildProgram(cl_program program, cl_uint count, const cl_device_id* devices,
                      const char* options, void (*notify)(cl_program, void*), void* data) {
  size_t bytes = 0;
  clGetProgramInfo(program, CL_PROGRAM_SOURCE, 0, nullptr, &bytes);
  std::string source(bytes, '\0');
  clGetProgramInfo(program, CL_PROGRAM_SOURCE, bytes, source.data(), nullptr);
  programs.push_back(std::string(options != nullptr ? options : "") + "\n" + source);
  FORWARD(clBuildProgram, program, count, devices, options, notify, data);
}

cl_int clFinish(cl_command_queue queue) {
  ++waits;
  FORWARD(clFinish, queue);
}

// The driver also calls this for an event that it has seen complete, to make the writes visible.
cl_int clWaitForEvents(cl_uint count, const cl_event* events) {
  cl_int status = CL_COMPLETE;
  clGetEventInfo(events[0], CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof(status), &status, nullptr);
  waits += count > 1 || status > CL_COMPLETE ? 1 : 0;
  FORWARD(clWaitForEvents, count, events);
}

cl_int clEnqueueNDRangeKernel(cl_command_queue queue, cl_kernel kernel, cl_uint rank,
                              const size_t* offset, const size_t* size, const size_t* group,
                              cl_uint count, const cl_event* after, cl_event* event) {
  ++queued;
  FORWARD(clEnqueueNDRangeKernel, queue, kernel, rank, offset, size, group, count, after, event);
}

cl_int clEnqueueCopyBuffer(cl_command_queue queue, cl_mem from, cl_mem to, size_t from_offset,
                           size_t to_offset, size_t bytes, cl_uint count, const cl_event* after,
                           cl_event* event) {
  ++queued;
  FORWARD(clEnqueueCopyBuffer, queue, from, to, from_offset, to_offset, bytes, count, after, event);
}

cl_int clEnqueueReadBuffer(cl_command_queue queue, cl_mem buffer, cl_bool blocks, size_t offset,
                           size_t bytes, void* to, cl_uint count, const cl_event* after,
                           cl_event* event) {
  ++queued;
  waits += blocks;
  FORWARD(clEnqueueReadBuffer, queue, buffer, blocks, offset, bytes, to, count, after, event);
}

cl_int clEnqueueWriteBuffer(cl_command_queue queue, cl_mem buffer, cl_bool blocks, size_t offset,
                            size_t bytes, const void* from, cl_uint count, const cl_event* after,
                            cl_event* event) {
  ++queued;
  waits += blocks;
  FORWARD(clEnqueueWriteBuffer, queue, buffer, blocks, offset, bytes, from, count, after, event);
}
