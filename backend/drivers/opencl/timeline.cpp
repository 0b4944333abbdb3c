#include "timeline.h"

#include <algorithm>

namespace pinion::drivers::opencl {
namespace {

struct Timelines {
  std::mutex mutex;  // guards `all`, and the opening of its members
  std::deque<Timeline> all;
};

// Is never destroyed, as a stream may be used after main().
Timelines& timelines() {
  static auto& timelines = *new Timelines;
  return timelines;
}

cl_int status_of(const Marker& marker) {
  return info<cl_int>(clGetEventInfo, marker.event.get(), CL_EVENT_COMMAND_EXECUTION_STATUS);
}

// A queue can wait only for events of its own context. This one ends when and as the marker does.
Owned<cl_event> proxy_in(cl_context context, const Marker& marker) {
  Owned<cl_event> proxy(create("clCreateUserEvent", clCreateUserEvent, context));
  const auto end = [](cl_event /*marker*/, cl_int status, void* retained) {
    const Owned<cl_event> event(static_cast<cl_event>(retained));
    (void)clSetUserEventStatus(event.get(), status);
  };
  check(clRetainEvent(proxy.get()), "clRetainEvent");
  const cl_int error = clSetEventCallback(marker.event.get(), CL_COMPLETE, end, proxy.get());
  if (error != CL_SUCCESS) {
    end(nullptr, error, proxy.get());
    fail(error, "clSetEventCallback");
  }
  return proxy;
}

}  // namespace

bool reached(const SharedMarker& marker) {
  if (marker != nullptr && status_of(*marker) > CL_COMPLETE) {
    return false;
  }
  // Only a wait makes the work's writes visible. It also reports work that failed.
  wait_for(marker);
  return true;
}

void wait_for(const SharedMarker& marker) {
  if (marker != nullptr) {
    cl_event event = marker->event.get();
    check(clWaitForEvents(1, &event), "clWaitForEvents");
  }
}

Timeline& Timeline::open(cl_context context, cl_command_queue queue, Owned<cl_mem> scratch) {
  auto& [mutex, all] = timelines();
  const std::scoped_lock lock(mutex);
  const auto closed = std::ranges::find(all, cl_command_queue{}, &Timeline::queue);
  Timeline& timeline = closed != all.end() ? *closed : all.emplace_back();
  timeline.context_ = context;
  timeline.scratch_ = std::move(scratch);
  timeline.queue_ = queue;
  return timeline;
}

Timeline& Timeline::of(cl_command_queue queue) {
  thread_local Timeline* last = nullptr;  // saves a lock for each launch
  if (last == nullptr || last->queue() != queue) {
    auto& [mutex, all] = timelines();
    const std::scoped_lock lock(mutex);
    const auto found = std::ranges::find(all, queue, &Timeline::queue);
    last = found != all.end() ? &*found : nullptr;
  }
  if (last == nullptr || queue == nullptr) {
    throw Failure(PINION_INVALID_ARGUMENT, "the stream is not one of this driver's");
  }
  return *last;
}

void Timeline::close() {
  const cl_int error = clFinish(queue_);
  const std::scoped_lock lock(mutex_);
  advance_to(calls_);
  scratch_.reset();
  queue_ = nullptr;
  check(error, "clFinish");
}

SharedMarker Timeline::marker_behind(uint64_t call) {
  const std::scoped_lock lock(mutex_);
  drop_reached_markers();
  if (known_finished(call)) {
    return nullptr;
  }
  const auto first = std::ranges::lower_bound(markers_, call, {}, &Marker::calls);
  return first != markers_.end() ? *first : mark(calls_, /*timed=*/false);
}

SharedMarker Timeline::record(bool timed) {
  // A few markers cost less to keep than to query at each record.
  constexpr size_t kFew = 16;
  const std::scoped_lock lock(mutex_);
  if (markers_.size() >= kFew) {
    drop_reached_markers();
  }
  return mark(count_call(), timed);
}

void Timeline::wait_on(const SharedMarker& marker) const {
  if (marker == nullptr || marker->waiter == this || reached(marker)) {
    return;
  }
  const Owned<cl_event> proxy = marker->context != context_ ? proxy_in(context_, *marker) : nullptr;
  cl_event event = proxy != nullptr ? proxy.get() : marker->event.get();
  check(clEnqueueBarrierWithWaitList(queue_, 1, &event, nullptr), "clEnqueueBarrierWithWaitList");
  marker->waiter = this;
}

void Timeline::finish() {
  const uint64_t calls = calls_;
  check(clFinish(queue_), "clFinish");
  const std::scoped_lock lock(mutex_);
  advance_to(calls);
}

SharedMarker Timeline::mark(uint64_t calls, bool timed) {
  auto marker = std::make_shared<Marker>();
  cl_event event = nullptr;
  if (timed) {
    // Intel's runtime stamps a marker when it enters the pipeline, before the work ahead of it
    // ends.
    const cl_uint zero = 0;
    check(clEnqueueFillBuffer(queue_, scratch_.get(), &zero, sizeof(zero), 0, sizeof(zero), 0,
                              nullptr, &event),
          "clEnqueueFillBuffer");
  } else {
    check(clEnqueueMarkerWithWaitList(queue_, 0, nullptr, &event), "clEnqueueMarkerWithWaitList");
  }
  marker->event.reset(event);
  marker->context = context_;
  marker->calls = calls;
  // Without a flush, OpenCL does not promise that a query or another queue ever sees it reached.
  check(clFlush(queue_), "clFlush");
  return markers_.emplace_back(std::move(marker));
}

// A marker that failed stays, so that what depends on it reports the failure.
void Timeline::drop_reached_markers() {
  while (!markers_.empty() && status_of(*markers_.front()) == CL_COMPLETE) {
    wait_for(markers_.front());
    advance_to(markers_.front()->calls);
  }
}

void Timeline::advance_to(uint64_t call) {
  finished_ = std::max(finished_.load(), call);
  while (!markers_.empty() && markers_.front()->calls <= call) {
    markers_.pop_front();
  }
}

}  // namespace pinion::drivers::opencl
