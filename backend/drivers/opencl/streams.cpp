#include "streams.h"

#include <mutex>

#include "handles.h"
#include "memory.h"

// An OpenCL event cannot be recorded again, so this holds the marker of the latest record.
struct PinionEvent {
  const bool timed;
  std::mutex mutex{};  // guards `marker`
  pinion::drivers::opencl::SharedMarker marker{};
};

namespace pinion::drivers::opencl {
namespace {

Timeline& timeline_of(PinionStream* stream) {
  return Timeline::of(reinterpret_cast<cl_command_queue>(stream));
}

SharedMarker latest_record(PinionEvent* event) {
  const std::scoped_lock lock(event->mutex);
  return event->marker;
}

PinionStatus stream_create(int32_t index, PinionStream** stream) {
  return to_status([&] {
    const Device& device = device_at(index);
    // Profiling is always on, as a timed event may be recorded on any stream.
    Owned<cl_command_queue> queue(create("clCreateCommandQueue", clCreateCommandQueue,
                                         device.context, device.id, CL_QUEUE_PROFILING_ENABLE));
    Timeline::open(device.context, queue.get(), make_buffer(device, sizeof(cl_uint)));
    *stream = reinterpret_cast<PinionStream*>(queue.release());
  });
}

PinionStatus stream_destroy(int32_t /*device*/, PinionStream* stream) {
  return to_status([&] {
    Timeline& timeline = timeline_of(stream);
    const Owned<cl_command_queue> queue(timeline.queue());
    timeline.close();
  });
}

// OpenCL cannot say whether a queue is idle, and a new marker takes a while to be reached even if
// it is. Work that an application queues by itself counts only once an event is recorded behind it.
PinionStatus stream_query(int32_t /*device*/, PinionStream* stream, int32_t* done) {
  return to_status([&] {
    Timeline& timeline = timeline_of(stream);
    *done = reached(timeline.marker_behind(timeline.calls())) ? 1 : 0;
  });
}

PinionStatus stream_synchronize(int32_t /*device*/, PinionStream* stream) {
  return to_status([&] { timeline_of(stream).finish(); });
}

PinionStatus stream_wait_event(int32_t /*device*/, PinionStream* stream, PinionEvent* event) {
  return to_status([&] {
    if (const SharedMarker marker = latest_record(event); !reached(marker)) {
      Timeline& timeline = timeline_of(stream);
      timeline.wait_on(marker);
      timeline.count_call();
    }
  });
}

PinionStatus event_create(int32_t /*device*/, uint32_t flags, PinionEvent** event) {
  return to_status([&] { *event = new PinionEvent{(flags & PINION_EVENT_TIMING) != 0}; });
}

PinionStatus event_destroy(int32_t /*device*/, PinionEvent* event) {
  delete event;
  return PINION_OK;
}

PinionStatus event_record(int32_t /*device*/, PinionEvent* event, PinionStream* stream) {
  return to_status([&] {
    SharedMarker marker = stream != nullptr ? timeline_of(stream).record(event->timed) : nullptr;
    const std::scoped_lock lock(event->mutex);
    event->marker.swap(marker);
  });
}

PinionStatus event_query(int32_t /*device*/, PinionEvent* event, int32_t* done) {
  return to_status([&] { *done = reached(latest_record(event)) ? 1 : 0; });
}

PinionStatus event_synchronize(int32_t /*device*/, PinionEvent* event) {
  return to_status([&] { wait_for(latest_record(event)); });
}

PinionStatus event_elapsed(int32_t /*device*/, PinionEvent* start, PinionEvent* end,
                           double* milliseconds) {
  return to_status([&] {
    const auto nanoseconds = [](PinionEvent* event) {
      const SharedMarker marker = latest_record(event);
      if (marker == nullptr) {
        throw Failure(PINION_INVALID_ARGUMENT, "an event must be recorded before it is timed");
      }
      return info<cl_ulong>(clGetEventProfilingInfo, marker->event.get(), CL_PROFILING_COMMAND_END);
    };
    *milliseconds =
        static_cast<double>(static_cast<int64_t>(nanoseconds(end) - nanoseconds(start)));
    *milliseconds /= 1e6;
  });
}

}  // namespace

void add_stream_functions(PinionDriver& driver) {
  driver.stream_create = stream_create;
  driver.stream_destroy = stream_destroy;
  driver.stream_query = stream_query;
  driver.stream_synchronize = stream_synchronize;
  driver.stream_wait_event = stream_wait_event;
  driver.event_create = event_create;
  driver.event_destroy = event_destroy;
  driver.event_record = event_record;
  driver.event_query = event_query;
  driver.event_synchronize = event_synchronize;
  driver.event_elapsed = event_elapsed;
}

}  // namespace pinion::drivers::opencl
