// A stand-in for the CUDA runtime, with two devices, that is stricter than the real one wherever
// CUDA leaves something undefined. It shows that the driver keeps the rules as they are written
// here; it is not a GPU. This file has errors, devices, streams and events.
#include <stand_in.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <map>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "backend/drivers/common/event.h"
#include "backend/drivers/common/work_queue.h"
#include "tests/cuda/state.h"

struct StandInStream : pinion::drivers::WorkQueue {
  int device = 0;
};

struct StandInEvent : pinion::drivers::Event {
  using Event::Event;
  int device = stand_in::current_device();
};

namespace stand_in {
namespace {

const pid_t kProcess = getpid();
std::atomic<cudaError_t> failure = cudaSuccess;
std::atomic<uint64_t> waits = 0;
std::atomic<uint64_t> queued = 0;
thread_local cudaError_t last_error = cudaSuccess;
std::atomic<uint64_t> orderings = 0;
thread_local int uncounted = 0;

// A device's context is the address of its flag.
using Context = std::atomic<bool>;
std::array<Context, kDevices> contexts{};
thread_local Context* context = nullptr;

void select(int device) {
  context = &contexts.at(device);
  *context = true;
}

int device_of_thread() {
  return context != nullptr ? static_cast<int>(context - contexts.data()) : 0;
}

int get_context(void** result) {
  *result = context;
  return 0;
}

int set_context(void* chosen) {
  context = static_cast<Context*>(chosen);
  return 0;
}

int get_context_state(int device, unsigned* /*flags*/, int* active) {
  if (device >= device_count()) {
    return cudaErrorInvalidDevice;
  }
  *active = has_context(device) ? 1 : 0;
  return 0;
}

void count_wait() {
  waits += uncounted == 0 ? 1 : 0;
}

cudaError_t ordering_call(const std::function<void()>& body) {
  ++orderings;
  return call(body);
}

// Null for the thread's own stream, whose work is done at once.
StandInStream* resolve(cudaStream_t stream) {
  static auto* const legacy = new std::array<StandInStream, kDevices>;  // may work until exit
  if (stream == nullptr || stream == cudaStreamLegacy) {
    return &legacy->at(current_device());
  }
  if (stream == cudaStreamPerThread) {
    return nullptr;
  }
  require(stream->device == current_device(), cudaErrorInvalidResourceHandle);
  return stream;
}

}  // namespace

cudaError_t call(const std::function<void()>& body) {
  try {
    require(getpid() == kProcess, cudaErrorInitializationError);
    require(failure == cudaSuccess, failure);
    body();
    return cudaSuccess;
  } catch (const Refusal& refusal) {
    return last_error = refusal.error;
  }
}

int current_device() {
  select(device_of_thread());
  return device_of_thread();
}

int device_count() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets it once a program runs.
  static const int kCount = std::getenv("STAND_IN_ONE_GPU") != nullptr ? 1 : kDevices;
  return kCount;
}

bool has_context(int device) {
  return contexts.at(device);
}

void forget_contexts() {
  for (Context& each : contexts) {
    each = false;
  }
}

void push(cudaStream_t stream, std::function<void()> work) {
  ++queued;
  auto task = [work = std::move(work)] {
    const DeviceAccess access;
    work();
  };
  if (StandInStream* target = resolve(stream)) {
    target->push(std::move(task));
  } else {
    task();
  }
}

void wait_for(cudaStream_t stream) {
  count_wait();
  if (const StandInStream* target = resolve(stream)) {
    target->drain();
  }
}

cudaError_t queue(cudaStream_t stream, std::function<void()> work) {
  return call([&] { push(stream, std::move(work)); });
}

cudaError_t queue_parallel(cudaStream_t stream, uint64_t count,
                           std::function<void(uint64_t, uint64_t)> body) {
  return queue(stream, [count, body = std::move(body)] {
    const uint64_t parts = count < 2000 ? 1 : 3;
    std::vector<std::jthread> threads;  // which inherit this one's access
    for (uint64_t part = 1; part < parts; ++part) {
      threads.emplace_back(body, count * part / parts, count * (part + 1) / parts);
    }
    body(0, count / parts);
  });
}

void fail_with(cudaError_t error) {
  failure = error;
}

uint64_t launches() {
  return queued;
}

uint64_t host_waits() {
  return waits;
}

CountAs::CountAs(uint64_t count) {
  waits += uncounted++ == 0 ? count : 0;
}

CountAs::~CountAs() {
  --uncounted;
}

uint64_t ordering_calls() {
  return orderings;
}

}  // namespace stand_in

using stand_in::call;
using stand_in::ordering_call;
using stand_in::require;

cudaError_t cudaGetLastError() {
  return std::exchange(stand_in::last_error, cudaSuccess);
}

const char* cudaGetErrorString(cudaError_t /*error*/) {
  return "refused by the stand-in";
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/) {
  const std::map<std::string_view, void*> functions{
      {"cuCtxGetCurrent", reinterpret_cast<void*>(stand_in::get_context)},
      {"cuCtxSetCurrent", reinterpret_cast<void*>(stand_in::set_context)},
      {"cuDevicePrimaryCtxGetState", reinterpret_cast<void*>(stand_in::get_context_state)}};
  return call([&] { *function = functions.contains(name) ? functions.at(name) : nullptr; });
}

cudaError_t cudaGetDeviceCount(int* count) {
  return call([&] { *count = stand_in::device_count(); });
}

cudaError_t cudaGetDevice(int* device) {
  return call([&] { *device = stand_in::device_of_thread(); });
}

cudaError_t cudaSetDevice(int device) {
  return call([&] {
    require(device >= 0 && device < stand_in::device_count(), cudaErrorInvalidDevice);
    stand_in::select(device);
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return call([&] {
    require(flags == cudaStreamNonBlocking);  // others would wait for PyTorch's default stream
    *stream = new StandInStream;
    (*stream)->device = stand_in::current_device();
  });
}

// CUDA returns at once and finishes the work later, which a caller could mistake for finished.
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return call([&] {
    require(stand_in::resolve(stream) == stream && stream->idle(), cudaErrorInvalidResourceHandle);
    delete stream;
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return ordering_call([&] {
    const StandInStream* target = stand_in::resolve(stream);
    require(target == nullptr || target->idle(), cudaErrorNotReady);
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call([&] { stand_in::wait_for(stream); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return ordering_call([&] { stand_in::push(stream, [mark = event->mark()] { mark.wait(); }); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return ordering_call([&] { *event = new StandInEvent((flags & cudaEventDisableTiming) == 0); });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return ordering_call([&] { delete event; });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return ordering_call([&] {
    StandInStream* target = stand_in::resolve(stream);
    require(target != nullptr && event->device == stand_in::current_device(),
            cudaErrorInvalidResourceHandle);
    event->record(*target);
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return ordering_call([&] { require(event->mark().reached(), cudaErrorNotReady); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call([&] {
    stand_in::count_wait();
    event->mark().wait();
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return call([&] {
    require(start->mark().reached() && end->mark().reached(), cudaErrorNotReady);
    try {
      *milliseconds = std::chrono::duration<float, std::milli>(end->time() - start->time()).count();
    } catch (const std::invalid_argument&) {
      require(false, cudaErrorInvalidResourceHandle);
    }
  });
}
