// A stream is an in-order command queue: a PinionStream* is the cl_command_queue itself.
#pragma once

#include <CL/cl.h>
#include <pinion/driver.h>

#include <memory>
#include <type_traits>

#include "platform.h"
#include "status.h"

namespace pinion::drivers::opencl {

// Where a call puts its work.
struct Queue {
  const Device& device;
  cl_command_queue handle;
};

// A point in a queue's work. An empty marker counts as reached.
using Marker = std::shared_ptr<std::remove_pointer_t<cl_event>>;

// Marks the end of the queue's work so far. It flushes the queue, or OpenCL would not promise that
// a query or another queue ever sees the marker reached.
Marker mark(cl_command_queue queue);

// Never blocks. Throws if the work before the marker failed.
bool reached(const Marker& marker);

// Holds back the queue's later work until the marker is reached.
void wait_on(cl_command_queue queue, const Marker& marker);

// Tells stream_query() that the stream was given work.
void note_work(PinionStream* stream);

// Calls body(const Queue&) to queue work. Without a stream, the work is finished on return.
template <class Body>
PinionStatus on_stream(int32_t device, PinionStream* stream, const Body& body) noexcept {
  cl_command_queue handle = nullptr;
  const PinionStatus queued = to_status([&] {
    const Device& chosen = device_at(device);
    handle = stream != nullptr ? reinterpret_cast<cl_command_queue>(stream) : chosen.queue.get();
    body(Queue{chosen, handle});
  });
  // A body that failed may have queued a part of its work.
  const PinionStatus ended = to_status([&] {
    if (stream != nullptr) {
      note_work(stream);
    } else if (handle != nullptr) {
      check(clFinish(handle), "clFinish");
    }
  });
  return ended != PINION_OK ? ended : queued;
}

void add_stream_functions(PinionDriver& driver);

}  // namespace pinion::drivers::opencl
