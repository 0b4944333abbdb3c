#include "streams.h"

#include <atomic>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "handles.h"

// An OpenCL event cannot be recorded again, so this holds the marker of the latest record.
struct PinionEvent {
  std::mutex mutex;  // guards `marker`
  pinion::drivers::opencl::Marker marker;
};

namespace pinion::drivers::opencl {
namespace {

// OpenCL cannot say whether a queue is idle, and a new marker takes a while to be reached even if
// it is. So a stream keeps its latest marker, and knows whether work was given since. Work that an
// application queues by itself is counted only once an event is recorded behind it.
struct Progress {
  std::atomic<uint64_t> given = 0;  // calls that queued work
  std::mutex mutex;                 // guards the next two
  uint64_t marked = 0;              // how many of those calls are before `marker`
  Marker marker;
};

struct Streams {
  std::shared_mutex mutex;  // guards the map, but not its values
  std::unordered_map<PinionStream*, Progress> progress;
};

// Is never destroyed, as a stream may be used after main().
Streams& streams() {
  static auto& all = *new Streams;
  return all;
}

Progress& progress_of(PinionStream* stream) {
  Streams& all = streams();
  const std::shared_lock lock(all.mutex);
  const auto found = all.progress.find(stream);
  if (found == all.progress.end()) {
    throw Failure(PINION_INVALID_ARGUMENT, "the stream is not one of this driver's");
  }
  return found->second;
}

cl_command_queue native(PinionStream* stream) {
  return reinterpret_cast<cl_command_queue>(stream);
}

// Returns a marker behind the stream's work. Unless `fresh` is set, it may reuse the last marker.
Marker mark_stream(PinionStream* stream, bool fresh) {
  Progress& progress = progress_of(stream);
  const std::scoped_lock lock(progress.mutex);
  if (const uint64_t given = progress.given; fresh || given != progress.marked) {
    progress.marker = mark(native(stream));
    progress.marked = given;
  }
  return progress.marker;
}

Marker latest_record(PinionEvent* event) {
  const std::scoped_lock lock(event->mutex);
  return event->marker;
}

void wait_for(const Marker& marker) {
  if (cl_event event = marker.get(); event != nullptr) {
    check(clWaitForEvents(1, &event), "clWaitForEvents");
  }
}

PinionStatus stream_create(int32_t index, PinionStream** stream) {
  return to_status([&] {
    const Device& device = device_at(index);
    // Profiling is always on, as a timed event may be recorded on any stream.
    Owned<cl_command_queue> queue(create("clCreateCommandQueue", clCreateCommandQueue,
                                         device.context, device.id, CL_QUEUE_PROFILING_ENABLE));
    const std::unique_lock lock(streams().mutex);
    streams().progress.try_emplace(reinterpret_cast<PinionStream*>(queue.get()));
    *stream = reinterpret_cast<PinionStream*>(queue.release());
  });
}

PinionStatus stream_destroy(int32_t /*device*/, PinionStream* stream) {
  return to_status([&] {
    const Owned<cl_command_queue> queue(native(stream));
    const cl_int error = clFinish(queue.get());
    const std::unique_lock lock(streams().mutex);
    streams().progress.erase(stream);
    check(error, "clFinish");
  });
}

PinionStatus stream_query(int32_t /*device*/, PinionStream* stream, int32_t* done) {
  return to_status([&] { *done = reached(mark_stream(stream, /*fresh=*/false)) ? 1 : 0; });
}

PinionStatus stream_synchronize(int32_t /*device*/, PinionStream* stream) {
  return to_status([&] {
    Progress& progress = progress_of(stream);
    const uint64_t given = progress.given;
    check(clFinish(native(stream)), "clFinish");
    const std::scoped_lock lock(progress.mutex);
    if (given > progress.marked) {
      progress.marked = given;
      progress.marker.reset();
    }
  });
}

PinionStatus stream_wait_event(int32_t /*device*/, PinionStream* stream, PinionEvent* event) {
  return to_status([&] {
    if (const Marker marker = latest_record(event); !reached(marker)) {
      wait_on(native(stream), marker);
      note_work(stream);
    }
  });
}

PinionStatus event_create(int32_t /*device*/, uint32_t /*flags*/, PinionEvent** event) {
  return to_status([&] { *event = new PinionEvent; });
}

PinionStatus event_destroy(int32_t /*device*/, PinionEvent* event) {
  delete event;
  return PINION_OK;
}

PinionStatus event_record(int32_t /*device*/, PinionEvent* event, PinionStream* stream) {
  return to_status([&] {
    Marker marker = stream != nullptr ? mark_stream(stream, /*fresh=*/true) : nullptr;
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
      const Marker marker = latest_record(event);
      if (marker == nullptr) {
        throw Failure(PINION_INVALID_ARGUMENT, "an event must be recorded before it is timed");
      }
      return info<cl_ulong>(clGetEventProfilingInfo, marker.get(), CL_PROFILING_COMMAND_END);
    };
    *milliseconds =
        static_cast<double>(static_cast<int64_t>(nanoseconds(end) - nanoseconds(start)));
    *milliseconds /= 1e6;
  });
}

}  // namespace

Marker mark(cl_command_queue queue) {
  cl_event event = nullptr;
  check(clEnqueueMarkerWithWaitList(queue, 0, nullptr, &event), "clEnqueueMarkerWithWaitList");
  Marker marker(event, Release{});
  check(clFlush(queue), "clFlush");
  return marker;
}

bool reached(const Marker& marker) {
  if (marker != nullptr &&
      info<cl_int>(clGetEventInfo, marker.get(), CL_EVENT_COMMAND_EXECUTION_STATUS) > CL_COMPLETE) {
    return false;
  }
  // Only a wait makes the work's writes visible. It also reports work that failed.
  wait_for(marker);
  return true;
}

void wait_on(cl_command_queue queue, const Marker& marker) {
  if (cl_event event = marker.get(); event != nullptr) {
    check(clEnqueueBarrierWithWaitList(queue, 1, &event, nullptr), "clEnqueueBarrierWithWaitList");
  }
}

void note_work(PinionStream* stream) {
  ++progress_of(stream).given;
}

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
