#include "status.h"

#include <new>

namespace pinion::drivers::opencl {
namespace {

thread_local std::string last_message;

struct KnownError {
  cl_int error;
  PinionStatus status;
  const char* name;
};

// The errors that a correct driver can meet. Others are reported by number.
constexpr KnownError kKnownErrors[] = {
    {CL_MEM_OBJECT_ALLOCATION_FAILURE, PINION_OUT_OF_MEMORY, "CL_MEM_OBJECT_ALLOCATION_FAILURE"},
    {CL_OUT_OF_HOST_MEMORY, PINION_OUT_OF_MEMORY, "CL_OUT_OF_HOST_MEMORY"},
    {CL_INVALID_BUFFER_SIZE, PINION_OUT_OF_MEMORY, "CL_INVALID_BUFFER_SIZE"},
    {CL_MAP_FAILURE, PINION_OUT_OF_MEMORY, "CL_MAP_FAILURE"},
    {CL_OUT_OF_RESOURCES, PINION_ERROR, "CL_OUT_OF_RESOURCES"},
    {CL_DEVICE_NOT_AVAILABLE, PINION_DEVICE_LOST, "CL_DEVICE_NOT_AVAILABLE"},
    {CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST, PINION_ERROR, "earlier work failed"},
    {CL_PROFILING_INFO_NOT_AVAILABLE, PINION_ERROR, "CL_PROFILING_INFO_NOT_AVAILABLE"},
    {CL_INVALID_VALUE, PINION_INVALID_ARGUMENT, "CL_INVALID_VALUE"},
};

PinionStatus report(PinionStatus status, const char* message) noexcept {
  try {
    last_message = message;
  } catch (const std::bad_alloc&) {
    last_message.clear();
  }
  return status;
}

}  // namespace

void fail(cl_int error, const std::string& call) {
  const std::string number = "OpenCL error " + std::to_string(error);
  for (const KnownError& known : kKnownErrors) {
    if (known.error == error) {
      throw Failure(known.status, (call + ": " + known.name).append(" (" + number + ")"));
    }
  }
  throw Failure(PINION_ERROR, call + ": " + number);
}

PinionStatus report_exception() noexcept {
  try {
    throw;
  } catch (const Failure& failure) {
    return report(failure.status(), failure.what());
  } catch (const std::bad_alloc&) {
    return report(PINION_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::exception& error) {
    return report(PINION_ERROR, error.what());
  } catch (...) {
    return report(PINION_ERROR, "the OpenCL implementation threw an unknown exception");
  }
}

const char* last_error() {
  return last_message.c_str();
}

}  // namespace pinion::drivers::opencl
