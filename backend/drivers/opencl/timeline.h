// How far an in-order command queue has got, counted in the calls that gave it work. OpenCL tells
// that only through markers, which cost too much to queue behind every call.
#pragma once

#include <CL/cl.h>

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>

#include "handles.h"

namespace pinion::drivers::opencl {

class Timeline;

// A point in a queue's work.
struct Marker {
  Owned<cl_event> event;
  cl_context context = nullptr;
  uint64_t calls = 0;                             // how many of the queue's calls are before it
  std::atomic<const Timeline*> waiter = nullptr;  // the last queue that was made to wait for it
};

// An empty one counts as reached.
using SharedMarker = std::shared_ptr<Marker>;

// Never blocks. Throws if the work before the marker failed.
bool reached(const SharedMarker& marker);

void wait_for(const SharedMarker& marker);

// Is never destroyed, but serves a new queue once its own is closed. The count goes on, so a call
// of a closed queue stays finished, and anything may keep a timeline's address with a call's
// number.
class Timeline {
 public:
  // The queue must stay alive until close(). Timed markers write one cl_uint to `scratch`.
  static Timeline& open(cl_context context, cl_command_queue queue,
                        Owned<cl_mem> scratch = nullptr);
  // Throws unless the queue is open.
  static Timeline& of(cl_command_queue queue);
  // Finishes the queue's work. The queue is closed even if that throws.
  void close();

  [[nodiscard]] cl_command_queue queue() const { return queue_; }
  [[nodiscard]] cl_context context() const { return context_; }

  // Counts a call whose work has been queued, and returns its number. The first is 1.
  uint64_t count_call() { return ++calls_; }
  [[nodiscard]] uint64_t calls() const { return calls_; }

  // Does not ask OpenCL, so it may be false of a call that has finished.
  [[nodiscard]] bool known_finished(uint64_t call) const { return call <= finished_; }

  // The first marker behind that call. One is queued only if there is none, and the call is not
  // known to have finished.
  SharedMarker marker_behind(uint64_t call);

  // A new marker, which is also behind any work that the application queued by itself. Only a
  // timed one is sure to have the time at which that work ended.
  SharedMarker record(bool timed);

  // Holds back the queue's later work until the marker, of any device, is reached. Never blocks.
  void wait_on(const SharedMarker& marker) const;

  // Waits for the queue's work.
  void finish();

 private:
  // These need `mutex_`.
  SharedMarker mark(uint64_t calls, bool timed);
  void drop_reached_markers();
  void advance_to(uint64_t call);

  std::atomic<cl_command_queue> queue_ = nullptr;  // NULL while closed
  cl_context context_ = nullptr;
  Owned<cl_mem> scratch_;
  std::atomic<uint64_t> calls_ = 0;
  std::mutex mutex_;  // guards `markers_`, and changes of `finished_`
  std::atomic<uint64_t> finished_ = 0;
  std::deque<SharedMarker> markers_;  // those beyond `finished_`, in the queue's order
};

}  // namespace pinion::drivers::opencl
