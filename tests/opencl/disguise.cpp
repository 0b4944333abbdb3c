#include "tests/opencl/disguise.h"

#include <CL/cl_ext.h>
#include <dlfcn.h>

#include <cstring>
#include <vector>

namespace {

using pinion::opencl_test::disguise;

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

}  // namespace

cl_int clGetPlatformIDs(cl_uint capacity, cl_platform_id* platforms, cl_uint* count) {
  return disguise.no_platform ? CL_PLATFORM_NOT_FOUND_KHR
                              : real(clGetPlatformIDs, __func__)(capacity, platforms, count);
}

cl_int clGetDeviceInfo(cl_device_id device, cl_device_info name, size_t capacity, void* answer,
                       size_t* bytes) {
  const cl_int error = real(clGetDeviceInfo, __func__)(device, name, capacity, answer, bytes);
  if (error != CL_SUCCESS || answer == nullptr) {
    return error;
  }
  if (name == CL_DEVICE_TYPE) {
    replace(answer, disguise.type);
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
