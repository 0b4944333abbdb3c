#include "backend/drivers/cuda/calls.h"

#include <string>

namespace pinion::drivers::cuda {
namespace {

PinionStatus status_of(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return PINION_OUT_OF_MEMORY;
    case cudaErrorInvalidValue:
    case cudaErrorInvalidDevice:
    case cudaErrorHostMemoryAlreadyRegistered:
      return PINION_INVALID_ARGUMENT;
    // After one of these every call fails, until the process ends.
    case cudaErrorECCUncorrectable:
    case cudaErrorIllegalAddress:
    case cudaErrorLaunchTimeout:
    case cudaErrorAssert:
    case cudaErrorHardwareStackError:
    case cudaErrorIllegalInstruction:
    case cudaErrorMisalignedAddress:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorInvalidPc:
    case cudaErrorLaunchFailure:
      return PINION_DEVICE_LOST;
    default:
      return PINION_ERROR;
  }
}

// Functions of CUDA's driver API, which is not linked, so that this library loads without it.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), name);
#endif
  if (function == nullptr) {
    throw Failure(PINION_UNSUPPORTED, std::string("the NVIDIA driver lacks ") + name);
  }
  return reinterpret_cast<Function*>(function);
}

struct Contexts {
  int (*get_current)(void**) = driver_function<int(void**)>("cuCtxGetCurrent");
  int (*set_current)(void*) = driver_function<int(void*)>("cuCtxSetCurrent");
  int (*primary_state)(int, unsigned*, int*) =
      driver_function<int(int, unsigned*, int*)>("cuDevicePrimaryCtxGetState");
};

const Contexts& contexts() {
  static const Contexts kContexts;
  return kContexts;
}

// Returns -1 if the thread has no context.
int current_device(void*& context) {
  int device = -1;
  if (contexts().get_current(&context) == 0 && context != nullptr) {
    check_release(cudaGetDevice(&device), "cudaGetDevice");
  }
  return device;
}

}  // namespace

void check(cudaError_t error, const char* call) {
  if (error != cudaSuccess) {
    (void)cudaGetLastError();  // or the next launch would report it again
    throw Failure(status_of(error), std::string(call) + ": " + cudaGetErrorString(error) +
                                        " (CUDA error " + std::to_string(error) + ")");
  }
}

void check_release(cudaError_t error, const char* call) {
  if (error != cudaErrorCudartUnloading) {
    check(error, call);
  }
}

DeviceScope::DeviceScope(int32_t device) {
  if (current_device(previous_) != device) {
    check_release(cudaSetDevice(device), "cudaSetDevice");
    restore_ = contexts().set_current;
  }
}

DeviceScope::~DeviceScope() {
  if (restore_ != nullptr) {
    (void)restore_(previous_);
  }
}

int32_t device_in_use() {
  void* context = nullptr;
  if (const int device = current_device(context); device >= 0) {
    return device;
  }
  unsigned flags = 0;
  int active = 0;
  for (int device = 0; contexts().primary_state(device, &flags, &active) == 0; ++device) {
    if (active != 0) {
      return device;
    }
  }
  return 0;
}

}  // namespace pinion::drivers::cuda
