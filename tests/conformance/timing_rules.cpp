// Event times and calls that may not block, against the host's clock. A busy machine only ever
// widens the bounds, or costs another attempt.
#include <chrono>
#include <functional>
#include <memory>
#include <thread>

#include "tests/conformance/subject.h"

namespace pinion::conformance {
namespace {

double host_milliseconds() {
  return std::chrono::duration<double, std::milli>(
             std::chrono::steady_clock::now().time_since_epoch())
      .count();
}

class Timing : public testing::Test {
 protected:
  // How far the device's clock may be from the host's. A wrong unit is a factor of 1,000.
  static constexpr double kMargin = 4;
  static constexpr int kAttempts = 4;

  void SetUp() override { skip_unless(driver().asynchronous(), "the driver has no streams"); }

  [[nodiscard]] double elapsed() const {
    double milliseconds = -1;
    const auto function = api().event_elapsed;
    skip_unless(
        function != nullptr &&
            takes(function(device(), start.handle(), end.handle(), &milliseconds), "event_elapsed"),
        "the driver cannot time events");
    return milliseconds;
  }

  // Whether the call, given an event behind much work, each time takes long and outlasts that work.
  [[nodiscard]] bool always_blocks(const std::function<void(std::unique_ptr<Event>&)>& call) const {
    const Ballast ballast;
    bool blocked = true;
    for (int attempt = 0; blocked && attempt < kAttempts; ++attempt) {
      auto event = std::make_unique<Event>(driver(), device());
      ballast.load(stream);
      event->record(stream);
      const bool was_busy = !stream.idle();
      const double before = host_milliseconds();
      call(event);
      blocked = was_busy && host_milliseconds() - before > 5 && stream.idle();
      finish(stream);
    }
    return blocked;
  }

  const Stream stream{driver(), device()};
  Event start{driver(), device(), /*timed=*/true};
  Event end{driver(), device(), /*timed=*/true};
};

TEST_F(Timing, IsInMilliseconds) {
  constexpr int kPause = 20;
  const double before = host_milliseconds();
  start.record(stream);
  start.wait();
  std::this_thread::sleep_for(std::chrono::milliseconds(kPause));
  end.record(stream);
  end.wait();
  const double longest = host_milliseconds() - before;
  const double measured = elapsed();
  EXPECT_TRUE(measured >= kPause / kMargin && measured <= longest * kMargin)
      << "it gave " << measured << " for between " << kPause << " and " << longest << " ms\n"
      << rule("event_elapsed gives the milliseconds from start to end");
}

TEST_F(Timing, IsOfWhenEventsAreReached) {
  const Ballast ballast;
  bool long_enough = false;
  for (int attempt = 0; !long_enough && attempt < kAttempts; ++attempt) {
    start.record(stream);
    start.wait();
    const double started = host_milliseconds();
    ballast.load(stream);
    end.record(stream);
    double still_working = started;
    for (double now = host_milliseconds(); !end.reached(); now = host_milliseconds()) {
      still_working = now;
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    finish(stream);
    long_enough = elapsed() + 1 >= (still_working - started) / kMargin;
  }
  EXPECT_TRUE(long_enough) << rule("event_elapsed includes the work between its events");
}

TEST_F(Timing, WaitingForAnEventDoesNotBlock) {
  const Stream other(driver(), device());
  EXPECT_FALSE(always_blocks([&](std::unique_ptr<Event>& event) { other.wait(*event); }))
      << rule("stream_wait_event never blocks");
}

TEST_F(Timing, DestroyingAnEventDoesNotBlock) {
  EXPECT_FALSE(always_blocks([](std::unique_ptr<Event>& event) { event.reset(); }))
      << rule("event_destroy never blocks");
}

}  // namespace
}  // namespace pinion::conformance
