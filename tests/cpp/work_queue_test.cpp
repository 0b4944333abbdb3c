#include "backend/drivers/common/work_queue.h"

#include <gtest/gtest.h>

#include <latch>
#include <numeric>
#include <vector>

#include "backend/drivers/common/event.h"

namespace pinion::drivers {
namespace {

TEST(WorkQueue, RunsTasksInOrderAfterPushHasReturned) {
  std::latch gate(1);
  std::vector<int> ran;
  WorkQueue queue;
  queue.push([&] { gate.wait(); });
  for (int task = 0; task < 100; ++task) {
    queue.push([&, task] { ran.push_back(task); });
  }
  EXPECT_FALSE(queue.idle());
  gate.count_down();
  queue.drain();
  std::vector<int> expected(100);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(ran, expected);
}

TEST(WorkQueue, AMarkIgnoresLaterWorkAndOutlivesTheQueue) {
  std::latch gate(1);
  Mark late;
  {
    WorkQueue queue;
    queue.push([] {});
    const Mark early = queue.mark();
    queue.push([&] { gate.wait(); });
    late = queue.mark();
    early.wait();
    EXPECT_FALSE(late.reached());
    gate.count_down();
  }
  EXPECT_TRUE(late.reached());
}

TEST(HostEvent, HasNoTimeUntilItIsReached) {
  std::latch gate(1);
  WorkQueue queue;
  Event event(/*timed=*/true);
  EXPECT_TRUE(event.mark().reached());
  queue.push([&] { gate.wait(); });
  event.record(queue);
  EXPECT_THROW(event.time(), std::invalid_argument);
  const auto released = Event::Clock::now();
  gate.count_down();
  event.mark().wait();
  EXPECT_GE(event.time(), released);
}

}  // namespace
}  // namespace pinion::drivers
