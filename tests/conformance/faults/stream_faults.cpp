// Faults in the functions for streams and events.
#include <set>

#include "tests/conformance/faults/tools.h"

namespace pinion::faults {
namespace {

constexpr auto kSucceeds = [](auto...) -> PinionStatus { return PINION_OK; };

template <int32_t kAnswer>
constexpr auto kAnswers =
    [](int32_t, auto*, int32_t* done) -> PinionStatus { return *done = kAnswer, PINION_OK; };

PinionStream* idle_stream(int32_t device) {
  PinionStream* stream = nullptr;
  return base().stream_create(device, &stream), stream;
}

std::set<PinionEvent*> recorded;

PinionStatus record_noted(int32_t device, PinionEvent* event, PinionStream* stream) {
  return recorded.insert(event), base().event_record(device, event, stream);
}

void add_queue_faults(Faults& faults) {
  const Verdict many{"Streams.CanBeMany", "many streams and events"};
  add(faults, "stream_create has 8 streams", many, [](Tables& t) {
    t.driver.stream_create = [](auto... arguments) -> PinionStatus {
      static int made = 0;
      return ++made <= 8 ? base().stream_create(arguments...) : PINION_ERROR;
    };
  });
  add(faults, "event_create has 256 events", many, [](Tables& t) {
    t.driver.event_create = [](auto... arguments) -> PinionStatus {
      static int made = 0;
      return ++made <= 256 ? base().event_create(arguments...) : PINION_ERROR;
    };
  });
  add(faults, "stream_destroy does not wait", {"Streams.Destroying*", "stream_destroy finishes"},
      [](Tables& t) { t.driver.stream_destroy = kSucceeds; });
  add(faults, "stream_destroy spoils its events",
      {"Streams.Destroying*", "an event outlives its stream"}, [](Tables& t) {
        static bool destroyed = false;
        t.driver.stream_destroy = [](auto... arguments) {
          return destroyed = true, base().stream_destroy(arguments...);
        };
        t.driver.event_query = [](auto... arguments) {
          return destroyed ? kAnswers<0>(arguments...) : base().event_query(arguments...);
        };
      });
  add(faults, "stream_query is always done", {"Streams.QueryIs*", "a stream is done only when"},
      [](Tables& t) { t.driver.stream_query = kAnswers<1>; });
  const Verdict fresh{"Streams.AreDoneAndReached*", "stream_query gives 1"};
  add(faults, "stream_query is never done", fresh,
      [](Tables& t) { t.driver.stream_query = kAnswers<0>; });
  add(faults, "stream_query does not answer", fresh,
      [](Tables& t) { t.driver.stream_query = kSucceeds; });
  const Verdict waits{"Streams.SynchronizeWaits", "stream_synchronize returns only when"};
  add(faults, "stream_synchronize does not wait", waits,
      [](Tables& t) { t.driver.stream_synchronize = kSucceeds; });
  const Verdict cores{"Streams.WorkOnWhichever*", "a stream works on whichever cores"};
  add(faults, "stream_place refuses a core that is not there", cores, [](Tables& t) {
    t.driver.stream_place = [](int32_t, PinionStream*, const int32_t* list,
                               size_t count) -> PinionStatus {
      return count > 0 && list[0] > 1023 ? PINION_INVALID_ARGUMENT : PINION_OK;
    };
  });
  add(faults, "stream_place refuses no cores", cores, [](Tables& t) {
    t.driver.stream_place = [](int32_t, PinionStream*, const int32_t*,
                               size_t count) -> PinionStatus {
      return count == 0 ? PINION_INVALID_ARGUMENT : PINION_OK;
    };
  });
}

void add_wait_faults(Faults& faults) {
  const Verdict holds{"Streams.AWaitHoldsWhatever*", "a stream that waits for an event"};
  add(faults, "stream_wait_event does nothing", holds,
      [](Tables& t) { t.driver.stream_wait_event = kSucceeds; });
  add(faults, "stream_wait_event follows a later record", holds, [](Tables& t) {
    t.driver.stream_wait_event = [](auto... arguments) -> PinionStatus {
      return put_off([=] { base().stream_wait_event(arguments...); }), PINION_OK;
    };
    t.driver.event_destroy = kSucceeds;
    catch_up_in_copy(t);
  });
  add(faults, "event_destroy frees a waiting stream", holds, [](Tables& t) {
    static std::set<PinionEvent*> destroyed;
    t.driver.stream_wait_event = [](int32_t device, PinionStream* stream,
                                    PinionEvent* event) -> PinionStatus {
      put_off([=] {
        (void)(destroyed.contains(event) ||
               base().stream_wait_event(device, stream, event) == PINION_OK);
      });
      return PINION_OK;
    };
    t.driver.event_destroy = [](int32_t, PinionEvent* event) -> PinionStatus {
      return destroyed.insert(event), PINION_OK;
    };
    catch_up_in_copy(t);
  });
  add(faults, "stream_wait_event ignores another device's event",
      {"Streams.AWaitHoldsAcross*", "a stream may wait for another"}, [](Tables& t) {
        t.driver.stream_wait_event = [](int32_t device, auto... arguments) {
          return device == 0 ? kSucceeds() : base().stream_wait_event(device, arguments...);
        };
      });
  add(faults, "stream_wait_event blocks", {"Timing.WaitingFor*", "stream_wait_event never blocks"},
      [](Tables& t) {
        t.driver.stream_wait_event = [](int32_t device, PinionStream*, PinionEvent* event) {
          return base().event_synchronize(device, event);
        };
      });
  add(faults, "event_destroy blocks", {"Timing.Destroying*", "event_destroy never blocks"},
      [](Tables& t) {
        t.driver.event_destroy = [](auto... arguments) {
          return base().event_synchronize(arguments...), base().event_destroy(arguments...);
        };
      });
}

void add_event_faults(Faults& faults) {
  const Verdict fresh{"Streams.AreDoneAndReached*", "an event that was never recorded"};
  add(faults, "stream_wait_event refuses a new event", fresh, [](Tables& t) {
    t.driver.event_record = record_noted;
    t.driver.stream_wait_event = [](int32_t device, PinionStream* stream,
                                    PinionEvent* event) -> PinionStatus {
      return recorded.contains(event) ? base().stream_wait_event(device, stream, event)
                                      : PINION_ERROR;
    };
  });
  add(faults, "event_synchronize refuses a new event", fresh, [](Tables& t) {
    t.driver.event_record = record_noted;
    t.driver.event_synchronize = [](int32_t device, PinionEvent* event) -> PinionStatus {
      return recorded.contains(event) ? base().event_synchronize(device, event) : PINION_ERROR;
    };
  });
  add(faults, "event_query is never done", fresh,
      [](Tables& t) { t.driver.event_query = kAnswers<0>; });
  add(faults, "event_query does not answer", fresh,
      [](Tables& t) { t.driver.event_query = kSucceeds; });
  add(faults, "event_query is always done",
      {"Streams.EventQuery*", "an event is reached only when"},
      [](Tables& t) { t.driver.event_query = kAnswers<1>; });
  const Verdict waits{"Streams.EventSynchronize*", "event_synchronize returns only when"};
  add(faults, "event_synchronize does not wait", waits,
      [](Tables& t) { t.driver.event_synchronize = kSucceeds; });
  add(faults, "event_record does nothing", waits,
      [](Tables& t) { t.driver.event_record = kSucceeds; });
  add(faults, "event_record ignores the stream", waits, [](Tables& t) {
    t.driver.event_record = [](int32_t device, PinionEvent* event, PinionStream*) {
      return base().event_record(device, event, idle_stream(device));
    };
  });
  add(faults, "event_record keeps the first mark", waits, [](Tables& t) {
    t.driver.event_record = [](int32_t device, PinionEvent* event, PinionStream* stream) {
      return recorded.contains(event) ? kSucceeds() : record_noted(device, event, stream);
    };
  });
  add(faults, "event_create has one event for all", waits, [](Tables& t) {
    t.driver.event_create = [](int32_t device, uint32_t flags, PinionEvent** event) {
      static PinionEvent* only = nullptr;
      const PinionStatus status =
          only == nullptr ? base().event_create(device, flags, &only) : kSucceeds();
      return *event = only, status;
    };
    t.driver.event_destroy = kSucceeds;
  });
}

template <int kTimes, int kOver>
void scale_times(Tables& t) {
  t.driver.event_elapsed = [](int32_t device, PinionEvent* start, PinionEvent* end, double* time) {
    const PinionStatus status = base().event_elapsed(device, start, end, time);
    return *time = *time * kTimes / kOver, status;
  };
}

void add_timing_faults(Faults& faults) {
  const Verdict units{"Timing.IsInMilliseconds", "event_elapsed gives the milliseconds"};
  add(faults, "event_elapsed gives seconds", units, scale_times<1, 1000>);
  add(faults, "event_elapsed gives microseconds", units, scale_times<1000, 1>);
  add(faults, "event_elapsed gives nanoseconds", units, scale_times<1000000, 1>);
  add(faults, "event_elapsed counts ticks of 83 ns as 1 ns", units, scale_times<1, 83>);
  add(faults, "event_elapsed swaps its events", units, scale_times<-1, 1>);
  add(faults, "event_elapsed does not answer", units,
      [](Tables& t) { t.driver.event_elapsed = kSucceeds; });
  add(faults, "event_create ignores its flags", {units.test, "event_elapsed does a valid call"},
      [](Tables& t) {
        t.driver.event_create = [](int32_t device, uint32_t, PinionEvent** event) {
          return base().event_create(device, 0, event);
        };
      });
  add(faults, "event_elapsed times the calls of event_record",
      {"Timing.IsOfWhen*", "event_elapsed includes the work"}, [](Tables& t) {
        static std::map<PinionEvent*, PinionEvent*> substitutes;
        t.driver.event_record = [](int32_t device, PinionEvent* event, PinionStream* stream) {
          base().event_create(device, PINION_EVENT_TIMING, &substitutes[event]);
          base().event_record(device, substitutes[event], idle_stream(device));
          return base().event_record(device, event, stream);
        };
        t.driver.event_elapsed = [](int32_t device, PinionEvent* start, PinionEvent* end,
                                    double* time) {
          return base().event_elapsed(device, substitutes[start], substitutes[end], time);
        };
      });
}

}  // namespace

void add_stream_faults(Faults& faults) {
  add_queue_faults(faults);
  add_wait_faults(faults);
  add_event_faults(faults);
  add_timing_faults(faults);
}

}  // namespace pinion::faults
