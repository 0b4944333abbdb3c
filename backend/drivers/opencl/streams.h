// A stream is an in-order command queue: a PinionStream* is the cl_command_queue itself.
#pragma once

#include <CL/cl.h>
#include <pinion/driver.h>

#include "buffers.h"
#include "platform.h"
#include "status.h"
#include "timeline.h"

namespace pinion::drivers::opencl {

// Where a call puts its work.
struct Queue {
  const Device& device;
  cl_command_queue handle;
};

// Calls body(const Queue&) to queue work. Without a stream, the work is finished on return.
template <class Body>
PinionStatus on_stream(int32_t device, PinionStream* stream, const Body& body) noexcept {
  Timeline* timeline = nullptr;
  const PinionStatus queued = to_status([&] {
    const Device& chosen = device_at(device);
    cl_command_queue handle =
        stream != nullptr ? reinterpret_cast<cl_command_queue>(stream) : chosen.queue.get();
    timeline = &Timeline::of(handle);
    Submission submission(*timeline);
    body(Queue{chosen, handle});
  });
  if (stream != nullptr || timeline == nullptr) {
    return queued;
  }
  // A body that failed may have queued a part of its work.
  const PinionStatus ended = to_status([&] { timeline->finish(); });
  return ended != PINION_OK ? ended : queued;
}

void add_stream_functions(PinionDriver& driver);

}  // namespace pinion::drivers::opencl
