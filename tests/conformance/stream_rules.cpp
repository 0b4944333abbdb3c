// Order within a stream, and events between streams.
#include <thread>

#include "tests/conformance/subject.h"

namespace pinion::conformance {
namespace {

class Streams : public testing::Test {
 protected:
  void SetUp() override {
    if (!driver().asynchronous()) {
      GTEST_SKIP() << "the driver has no streams";
    }
  }

  void TearDown() override {
    finish(first);
    finish(second);
  }

  // Behind much other work, the message goes to the device.
  void send() {
    ballast.load(first);
    first.copy(PINION_COPY_TO_DEVICE, on_device.at(), outbox.at(), message.size());
  }

  void fetch(const Stream& stream) {
    stream.copy(PINION_COPY_TO_HOST, inbox.at(), on_device.at(), message.size());
  }

  testing::AssertionResult arrived() { return same(inbox.read(), message); }

  const Bytes message = random_bytes(1000, 1);
  const Buffer outbox{PINION_MEMORY_PINNED, message};
  const Buffer on_device{PINION_MEMORY_DEVICE, Bytes(message.size())};
  const Buffer inbox{PINION_MEMORY_PINNED, Bytes(message.size())};
  const Ballast ballast;
  const Stream first{driver(), device()};
  const Stream second{driver(), device()};
  Event event{driver(), device()};
};

TEST_F(Streams, RunInOrder) {
  send();
  fetch(first);
  finish(first);
  EXPECT_TRUE(arrived()) << rule("a stream runs its work in order");
}

TEST_F(Streams, SynchronizeWaits) {
  send();
  fetch(first);
  first.synchronize();
  EXPECT_TRUE(arrived()) << rule("stream_synchronize returns only when the work has finished");
  EXPECT_TRUE(first.idle()) << rule("a stream is done after stream_synchronize");
}

TEST_F(Streams, QueryIsTruthful) {
  send();
  fetch(first);
  while (!first.idle()) {
    std::this_thread::yield();
  }
  EXPECT_TRUE(arrived()) << rule("a stream is done only when its work has finished");
}

TEST_F(Streams, EventSynchronizeWaitsForTheLatestRecord) {
  event.record(second);
  send();
  fetch(first);
  event.record(first);
  event.wait();
  EXPECT_TRUE(arrived()) << rule("event_synchronize returns only when the event is reached");
}

TEST_F(Streams, EventQueryIsTruthful) {
  EXPECT_TRUE(event.reached()) << rule("an event that was never recorded counts as reached");
  send();
  fetch(first);
  event.record(first);
  while (!event.reached()) {
    std::this_thread::yield();
  }
  EXPECT_TRUE(arrived()) << rule("an event is reached only when the work before it has finished");
}

TEST_F(Streams, AWaitHoldsWhateverBecomesOfTheEvent) {
  send();
  {
    const Stream idle(driver(), device());
    Event sent(driver(), device());
    sent.record(first);
    second.wait(sent);
    sent.record(idle);
  }
  fetch(second);
  finish(second);
  EXPECT_TRUE(arrived()) << rule(
      "a stream that waits for an event runs nothing before its record as of then");
}

TEST_F(Streams, AWaitHoldsAcrossDevices) {
  if (device() == 0) {
    GTEST_SKIP() << "there is only one device";
  }
  const Stream elsewhere(driver(), 0);
  send();
  fetch(first);
  event.record(first);
  elsewhere.wait(event);
  finish(elsewhere);
  EXPECT_TRUE(arrived()) << rule("a stream may wait for another device's event");
}

TEST_F(Streams, DestroyingAStreamFinishesItsWork) {
  send();
  event.record(first);
  {
    const Stream brief(driver(), device());
    brief.wait(event);
    fetch(brief);
    event.record(brief);
  }
  EXPECT_TRUE(arrived()) << rule("stream_destroy finishes the stream's work");
  EXPECT_TRUE(event.reached()) << rule("an event outlives its stream");
}

TEST_F(Streams, EventsAreTimed) {
  Event start(driver(), device(), /*timed=*/true);
  Event end(driver(), device(), /*timed=*/true);
  start.record(first);
  send();
  end.record(first);
  finish(first);
  try {
    EXPECT_GT(start.milliseconds_until(end), 0) << rule("event_elapsed measures from start to end");
  } catch (const DriverError& error) {
    if (error.status() != PINION_UNSUPPORTED) {
      throw;
    }
    GTEST_SKIP() << "the driver cannot time events";
  }
}

}  // namespace
}  // namespace pinion::conformance
