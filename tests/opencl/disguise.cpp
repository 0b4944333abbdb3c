#include "tests/opencl/disguise.h"

#include <CL/cl_ext.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <vector>

namespace {

using pinion::opencl_test::before_device_copy;
using pinion::opencl_test::disguise;
using pinion::opencl_test::fills;
using pinion::opencl_test::markers_and_barriers;

template <class Function>
Function* real(Function* /*ours*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

template <class Value>
void replace(void* answer, Value value) {
  if (value != 0) {
    std::memcpy(answer, &value, sizeof(value));
  }
}

cl_int answer_with(const char* text, size_t capacity, void* answer, size_t* bytes) {
  if (bytes != nullptr) {
    *bytes = std::strlen(text) + 1;
  }
  if (answer != nullptr) {
    (void)std::snprintf(static_cast<char*>(answer), capacity, "%s", text);
  }
  return CL_SUCCESS;
}

// Its address is the handle of the twin platform and of its device, which can only be queried.
char twin;

bool is_rusticl(const void* handle) {
  return disguise.rusticl != nullptr && (handle == &twin || !disguise.twin_platform);
}

cl_device_id first_real_device() {
  cl_platform_id platform = nullptr;
  cl_device_id device = nullptr;
  real(clGetPlatformIDs, "clGetPlatformIDs")(1, &platform, nullptr);
  clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, nullptr);
  return device;
}

}  // namespace

cl_int clGetPlatformIDs(cl_uint capacity, cl_platform_id* platforms, cl_uint* count) {
  if (disguise.no_platform) {
    return CL_PLATFORM_NOT_FOUND_KHR;
  }
  if (disguise.twin_platform && platforms != nullptr) {
    *platforms++ = reinterpret_cast<cl_platform_id>(&twin);
    --capacity;
  }
  const cl_int error = real(clGetPlatformIDs, __func__)(capacity, platforms, count);
  if (disguise.twin_platform && count != nullptr) {
    ++*count;
  }
  return error;
}

cl_int clGetPlatformInfo(cl_platform_id platform, cl_platform_info name, size_t capacity,
                         void* answer, size_t* bytes) {
  return name == CL_PLATFORM_NAME && is_rusticl(platform)
             ? answer_with("rusticl", capacity, answer, bytes)
             : real(clGetPlatformInfo, __func__)(platform, name, capacity, answer, bytes);
}

cl_int clGetDeviceIDs(cl_platform_id platform, cl_device_type type, cl_uint capacity,
                      cl_device_id* devices, cl_uint* count) {
  if (static_cast<void*>(platform) != &twin) {
    return real(clGetDeviceIDs, __func__)(platform, type, capacity, devices, count);
  }
  if (devices != nullptr) {
    *devices = reinterpret_cast<cl_device_id>(&twin);
  }
  if (count != nullptr) {
    *count = 1;
  }
  return CL_SUCCESS;
}

cl_context clCreateContext(const cl_context_properties* properties, cl_uint count,
                           const cl_device_id* devices,
                           void (*notify)(const char*, const void*, size_t, void*), void* data,
                           cl_int* error) {
  if (static_cast<void*>(devices[0]) == &twin) {
    *error = CL_INVALID_DEVICE;
    return nullptr;
  }
  return real(clCreateContext, __func__)(properties, count, devices, notify, data, error);
}

cl_int clGetDeviceInfo(cl_device_id device, cl_device_info name, size_t capacity, void* answer,
                       size_t* bytes) {
  if (name == CL_DRIVER_VERSION && is_rusticl(device)) {
    return answer_with(disguise.rusticl, capacity, answer, bytes);
  }
  const bool is_twin = static_cast<void*>(device) == &twin;
  device = is_twin ? first_real_device() : device;
  const cl_int error = real(clGetDeviceInfo, __func__)(device, name, capacity, answer, bytes);
  if (error != CL_SUCCESS || answer == nullptr) {
    return error;
  }
  if (name == CL_DEVICE_TYPE) {
    replace(answer, is_twin ? CL_DEVICE_TYPE_GPU : disguise.type);
  } else if (name == CL_DEVICE_MAX_WORK_GROUP_SIZE) {
    replace(answer, disguise.max_group_size);
  } else if (name == CL_DEVICE_MAX_MEM_ALLOC_SIZE) {
    replace(answer, disguise.max_buffer_bytes);
  } else if (name == CL_DEVICE_GLOBAL_MEM_SIZE) {
    replace(answer, disguise.memory_bytes);
  } else if ((name == CL_DEVICE_EXTENSIONS && disguise.no_extensions) ||
             (name == CL_DEVICE_COMPILER_AVAILABLE && disguise.no_compiler)) {
    std::memset(answer, 0, capacity);
  }
  return CL_SUCCESS;
}

cl_program clCreateProgramWithSource(cl_context context, cl_uint count, const char** texts,
                                     const size_t* /*lengths*/, cl_int* error) {
  std::vector<const char*> all(texts, texts + count);
  if (disguise.no_extensions) {
    all.insert(all.begin(),
               "#pragma GCC poison double atom_add atom_sub atom_xchg atom_inc atom_dec "
               "atom_cmpxchg atom_min atom_max atom_and atom_or atom_xor\n");
  }
  if (disguise.faulty_sources) {
    all.push_back("\nconstant int x = planted_mistake;\n");
  }
  return real(clCreateProgramWithSource, __func__)(context, all.size(), all.data(), nullptr, error);
}

cl_int clEnqueueReadBuffer(cl_command_queue queue, cl_mem buffer, cl_bool blocking, size_t offset,
                           size_t bytes, void* to, cl_uint waits, const cl_event* list,
                           cl_event* event) {
  return disguise.lazy_and_full
             ? CL_MEM_OBJECT_ALLOCATION_FAILURE
             : real(clEnqueueReadBuffer, __func__)(queue, buffer, blocking, offset, bytes, to,
                                                   waits, list, event);
}

cl_int clEnqueueCopyBuffer(cl_command_queue queue, cl_mem from, cl_mem to, size_t from_offset,
                           size_t to_offset, size_t bytes, cl_uint waits, const cl_event* list,
                           cl_event* event) {
  if (before_device_copy) {
    before_device_copy();
  }
  return real(clEnqueueCopyBuffer, __func__)(queue, from, to, from_offset, to_offset, bytes, waits,
                                             list, event);
}

cl_int clEnqueueMarkerWithWaitList(cl_command_queue queue, cl_uint waits, const cl_event* list,
                                   cl_event* event) {
  ++markers_and_barriers;
  return real(clEnqueueMarkerWithWaitList, __func__)(queue, waits, list, event);
}

cl_int clEnqueueBarrierWithWaitList(cl_command_queue queue, cl_uint waits, const cl_event* list,
                                    cl_event* event) {
  ++markers_and_barriers;
  return real(clEnqueueBarrierWithWaitList, __func__)(queue, waits, list, event);
}

cl_int clEnqueueFillBuffer(cl_command_queue queue, cl_mem buffer, const void* pattern,
                           size_t pattern_bytes, size_t offset, size_t bytes, cl_uint waits,
                           const cl_event* list, cl_event* event) {
  ++fills;
  return real(clEnqueueFillBuffer, __func__)(queue, buffer, pattern, pattern_bytes, offset, bytes,
                                             waits, list, event);
}

cl_int clGetEventProfilingInfo(cl_event event, cl_profiling_info name, size_t capacity,
                               void* answer, size_t* bytes) {
  cl_command_type type = 0;
  clGetEventInfo(event, CL_EVENT_COMMAND_TYPE, sizeof(type), &type, nullptr);
  if (disguise.early_markers && (type == CL_COMMAND_MARKER || type == CL_COMMAND_BARRIER)) {
    name = CL_PROFILING_COMMAND_QUEUED;
  }
  return real(clGetEventProfilingInfo, __func__)(event, name, capacity, answer, bytes);
}

cl_mem clCreateBuffer(cl_context context, cl_mem_flags flags, size_t bytes, void* host,
                      cl_int* error) {
  if (disguise.create_error != 0) {
    *error = disguise.create_error;
    return nullptr;
  }
  return real(clCreateBuffer, __func__)(context, flags, bytes, host, error);
}

void* clEnqueueMapBuffer(cl_command_queue queue, cl_mem buffer, cl_bool blocking,
                         cl_map_flags flags, size_t offset, size_t bytes, cl_uint waits,
                         const cl_event* list, cl_event* event, cl_int* error) {
  if (disguise.map_error != 0) {
    *error = disguise.map_error;
    return nullptr;
  }
  return real(clEnqueueMapBuffer, __func__)(queue, buffer, blocking, flags, offset, bytes, waits,
                                            list, event, error);
}
