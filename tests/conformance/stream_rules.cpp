// Order within a stream, and events between streams.
#include <algorithm>
#include <list>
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

// Whichever kind of copy jumps the queue, another kind is still ahead of it.
TEST_F(Streams, RunInOrder) {
  const Buffer zeros(PINION_MEMORY_PINNED, Bytes(2 * kMiB));
  const Buffer stop(PINION_MEMORY_DEVICE, Bytes(zeros.size()));
  ballast.load(first);
  for (int upload = 0; upload < 32; ++upload) {
    first.copy(PINION_COPY_TO_DEVICE, stop.at(), zeros.at(), zeros.size());
  }
  first.copy(PINION_COPY_ON_DEVICE, stop.at(), on_device.at(), message.size());
  first.copy(PINION_COPY_TO_DEVICE, stop.at(), outbox.at(), message.size());
  first.copy(PINION_COPY_ON_DEVICE, on_device.at(), stop.at(), message.size());
  fetch(first);
  finish(first);
  EXPECT_TRUE(arrived()) << rule("a stream runs its work in order");
}

TEST_F(Streams, ACopyWithoutOneIsFinishedWhenItReturns) {
  no_stream().copy(PINION_COPY_TO_DEVICE, on_device.at(), outbox.at(), message.size());
  fetch(no_stream());
  EXPECT_TRUE(arrived()) << rule("a copy without a stream is finished when it returns");
}

TEST_F(Streams, AreDoneAndReachedWhenNew) {
  int32_t done = -1;
  driver().check(api().stream_query(device(), first.handle(), &done), "stream_query");
  EXPECT_EQ(done, 1) << rule("stream_query gives 1 for a stream without work");
  done = -1;
  driver().check(api().event_query(device(), event.handle(), &done), "event_query");
  const std::string broken = rule("an event that was never recorded counts as reached");
  EXPECT_EQ(done, 1) << broken;
  EXPECT_NO_THROW(event.wait()) << broken;
  EXPECT_NO_THROW(first.wait(event)) << broken;
}

TEST_F(Streams, CanBeMany) {
  std::list<Stream> streams;
  std::list<Event> events;
  const std::string broken = rule("many streams and events can be live at once");
  for (size_t i = 0; i < 16; ++i) {
    ASSERT_NO_THROW(streams.emplace_back(driver(), device())) << broken;
    streams.back().copy(PINION_COPY_TO_DEVICE, on_device.at(i), outbox.at(i), 1);
    for (int made = 0; made < 20; ++made) {
      ASSERT_NO_THROW(events.emplace_back(driver(), device()).record(streams.back())) << broken;
    }
    first.wait(events.back());
  }
  first.copy(PINION_COPY_TO_DEVICE, on_device.at(16), outbox.at(16), message.size() - 16);
  fetch(first);
  finish(first);
  EXPECT_TRUE(arrived()) << broken;
}

TEST_F(Streams, WorkOnWhicheverCoresTheyAreGiven) {
  const std::string broken = rule("a stream works on whichever cores it is given");
  for (const std::vector<int32_t>& cores : {std::vector{0}, {1'000'000}, {}}) {
    std::fill_n(inbox.at(), message.size(), 0);
    first.copy(PINION_COPY_TO_DEVICE, on_device.at(), outbox.at(), message.size());
    EXPECT_NO_THROW(first.place(cores)) << broken;
    fetch(first);
    finish(first);
    EXPECT_TRUE(arrived()) << broken;
  }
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
  Event other(driver(), device());
  other.record(second);
  event.wait();
  EXPECT_TRUE(arrived()) << rule("event_synchronize returns only when the event is reached");
  EXPECT_TRUE(event.reached()) << rule("an event is reached after event_synchronize");
}

TEST_F(Streams, EventQueryIsTruthful) {
  event.record(second);
  event.wait();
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

}  // namespace
}  // namespace pinion::conformance
