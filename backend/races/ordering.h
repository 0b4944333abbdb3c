// Vector clocks: the happens-before order of streams, events and the host.
//
// All host threads count as one. Newly queued work comes after all that the host has waited for.
#pragma once

#include <pinion/memory_source.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>

namespace pinion::races {

// A stretch of one stream's work, between two points that something can wait for.
struct Moment {
  StreamId stream;
  uint64_t tick;
};

class Ordering {
 public:
  // The moment of the work that is now being queued on the stream.
  Moment now(StreamId stream) {
    asked_.erase(stream);
    return {.stream = stream, .tick = worked_[stream] = streams_[stream][stream] + 1};
  }

  // The last of the stream's ticks that comes before the work that `observer` is given next.
  uint64_t known(StreamId observer, StreamId stream) {
    return observer == stream ? UINT64_MAX
                              : std::max(streams_[kHostStream][stream], streams_[observer][stream]);
  }
  bool follows(StreamId observer, Moment moment) {
    return known(observer, moment.stream) >= moment.tick;
  }

  void record(const void* event, StreamId stream) {
    events_[event] = mark(stream);
    asked_.erase(event);
  }
  void forget(const void* event) {
    events_.erase(event);
    asked_.erase(event);
  }

  // Returns false for the host's first query about work that it has not waited for.
  bool may_say_done(StreamId stream) {
    return host_knows(mark(stream)) || !asked_.insert(stream).second;
  }
  bool may_say_reached(const void* event) {
    const auto found = events_.find(event);
    return found == events_.end() || host_knows(found->second) || !asked_.insert(event).second;
  }

  // The waiter may be the host.
  void wait_for_event(StreamId waiter, const void* event) {
    if (const auto found = events_.find(event); found != events_.end()) {
      join(waiter, found->second);
    }
  }
  void wait_for_stream(StreamId waiter, StreamId stream) { join(waiter, mark(stream)); }

 private:
  using Clock = std::map<StreamId, uint64_t>;  // by stream: the last tick that happened before

  Clock mark(StreamId stream) {
    Clock& clock = streams_[stream];
    clock[stream] = worked_[stream];
    return clock;
  }

  bool host_knows(const Clock& clock) {
    return std::ranges::all_of(clock, [&](const auto& entry) {
      return follows(kHostStream, {entry.first, entry.second});
    });
  }

  void join(StreamId waiter, const Clock& other) {
    Clock& clock = streams_[waiter];
    for (const auto& [stream, tick] : other) {
      clock[stream] = std::max(clock[stream], tick);
    }
  }

  std::map<StreamId, Clock> streams_;
  std::map<StreamId, uint64_t> worked_;  // the tick of each stream's latest work
  std::map<const void*, Clock> events_;
  std::set<const void*> asked_;  // streams and events queried since their latest work
};

}  // namespace pinion::races
