// The order that the opencl driver keeps between streams, and the overlap that it leaves them.
#include <chrono>
#include <future>
#include <latch>
#include <thread>

#include "backend/runtime/stream.h"
#include "tests/opencl/fixture.h"

namespace pinion::opencl_test {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

cl_context context_of(const Stream& stream) {
  cl_context context = nullptr;
  EXPECT_EQ(
      clGetCommandQueueInfo(reinterpret_cast<cl_command_queue>(stream.handle()), CL_QUEUE_CONTEXT,
                            sizeof(cl_context), static_cast<void*>(&context), nullptr),
      CL_SUCCESS);
  return context;
}

// Holds back a stream's work, through its native handle, until it is destroyed.
class Gate {
 public:
  explicit Gate(const Stream& stream) {
    auto* queue = reinterpret_cast<cl_command_queue>(stream.handle());
    event_ = clCreateUserEvent(context_of(stream), nullptr);
    EXPECT_EQ(clEnqueueBarrierWithWaitList(queue, 1, &event_, nullptr), CL_SUCCESS);
  }

  ~Gate() {
    EXPECT_EQ(clSetUserEventStatus(event_, CL_COMPLETE), CL_SUCCESS);
    EXPECT_EQ(clReleaseEvent(event_), CL_SUCCESS);
  }

  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;

 private:
  cl_event event_ = nullptr;
};

bool is_idle_within(std::chrono::milliseconds time, const Stream& stream) {
  const auto end = std::chrono::steady_clock::now() + time;
  while (!stream.idle() && std::chrono::steady_clock::now() < end) {
    std::this_thread::sleep_for(1ms);
  }
  return stream.idle();
}

bool is_held_back(const Stream& stream) {
  return !is_idle_within(50ms, stream);
}

bool finishes(const Stream& stream) {
  return is_idle_within(10s, stream);
}

// Copies are the work, as they need no kernel that could be slow to compile.
class TwoStreams : public OpenCl {
 protected:
  void SetUp() override {
    OpenCl::SetUp();
    if (!IsSkipped()) {
      open_as({});
      first = std::make_unique<Stream>(driver, 0);
      second = std::make_unique<Stream>(driver, 0);
      shared = upload(Bytes(2));
      other = upload(Bytes(2));
    }
  }

  void TearDown() override {
    first.reset();
    second.reset();
    OpenCl::TearDown();
  }

  static void write(const Stream& stream, uint8_t* to) {
    static constexpr uint8_t kByte = 7;
    stream.copy(PINION_COPY_TO_DEVICE, to, &kByte, 1);
  }

  std::unique_ptr<Stream> first;
  std::unique_ptr<Stream> second;
  uint8_t* shared = nullptr;
  uint8_t* other = nullptr;
};

TEST_F(TwoStreams, UsesOfOneBufferAreOrderedUnlessBothRead) {
  for (const bool first_writes : {false, true}) {
    for (const bool second_writes : {false, true}) {
      std::array<uint8_t, 2> host{};
      const auto use = [&](const Stream& stream, bool writes, size_t offset) {
        writes ? write(stream, shared + offset)
               : stream.copy(PINION_COPY_TO_HOST, &host.at(offset), shared + offset, 1);
      };
      {
        const Gate gate(*first);
        use(*first, first_writes, 0);
        use(*second, second_writes, 1);
        EXPECT_TRUE(first_writes || second_writes ? is_held_back(*second) : finishes(*second))
            << first_writes << second_writes;
      }
      first->synchronize();
      second->synchronize();
    }
  }
}

TEST_F(TwoStreams, AWriteWaitsForEveryReader) {
  const Stream third(driver, 0);
  {
    const Gate gate(*first);
    first->copy(PINION_COPY_ON_DEVICE, other, shared, 1);
    second->copy(PINION_COPY_ON_DEVICE, allocate<uint8_t>(1), shared, 1);
    write(third, shared + 1);
    EXPECT_TRUE(is_held_back(third));
  }
  EXPECT_TRUE(finishes(third));
}

TEST_F(TwoStreams, ACallWithoutAStreamWaitsForAStreamsWrite) {
  std::future<Bytes> downloaded;
  {
    const Gate gate(*first);
    write(*first, shared);
    downloaded = std::async(std::launch::async, [&] { return download(shared, 2); });
    EXPECT_EQ(downloaded.wait_for(50ms), std::future_status::timeout);
  }
  EXPECT_EQ(downloaded.get(), Bytes({7, 0}));
}

TEST_F(TwoStreams, AnUploadOverlapsWithWorkAfterTheBuffersLastUse) {
  for (const bool synchronized : {false, true}) {
    write(*first, shared);
    Event used(driver, 0);
    synchronized ? first->synchronize() : used.record(*first);
    const Gate gate(*first);
    write(*first, other);
    Event later(driver, 0);
    later.record(*first);
    write(*second, shared);
    EXPECT_TRUE(finishes(*second)) << synchronized;
  }
}

TEST_F(TwoStreams, TheFirstOfManyUnreachedMarkersIsWaitedFor) {
  auto early = std::make_unique<Gate>(*first);
  write(*first, shared);
  Event event(driver, 0);
  event.record(*first);
  const Gate late(*first);
  for (int record = 0; record < 100; ++record) {
    event.record(*first);
  }
  write(*second, shared);
  EXPECT_TRUE(is_held_back(*second));
  early.reset();
  EXPECT_TRUE(finishes(*second));
}

TEST_F(TwoStreams, OnlyAChangeOfStreamCostsAMarkerAndABarrier) {
  const Gate gate(*first);
  const int before = markers_and_barriers;
  for (int repeat = 0; repeat < 5; ++repeat) {
    first->copy(PINION_COPY_ON_DEVICE, other, shared, 1);
  }
  EXPECT_EQ(markers_and_barriers, before);
  for (int repeat = 0; repeat < 5; ++repeat) {
    second->copy(PINION_COPY_ON_DEVICE, shared, other, 1);
  }
  EXPECT_EQ(markers_and_barriers, before + 2);
}

TEST_F(TwoStreams, ANewStreamDoesNotInheritTheUsesOfADestroyedOne) {
  write(*first, shared);
  first.reset();
  first = std::make_unique<Stream>(driver, 0);
  const Gate gate(*first);
  write(*first, other);
  write(*second, shared);
  EXPECT_TRUE(finishes(*second));
  write(*second, other);
  EXPECT_TRUE(is_held_back(*second));
}

TEST_F(TwoStreams, ACallThatIsStillQueuingDelaysOnlyTheUsesOfItsBuffers) {
  std::latch entered(1);
  std::latch resumed(1);
  before_device_copy = [&] {
    entered.count_down();
    resumed.wait();
  };
  uint8_t* unrelated = upload(Bytes(1));
  write(*first, other);
  std::jthread slow([&] { first->copy(PINION_COPY_ON_DEVICE, shared, other, 1); });
  entered.wait();
  auto beside = std::async(std::launch::async, [&] {
    write(*first, shared + 1);
    write(*second, unrelated);
    return finishes(*first) && finishes(*second);
  });
  EXPECT_EQ(beside.wait_for(30s), std::future_status::ready);
  uint8_t seen = 0;
  auto behind = std::async(std::launch::async, [&] {
    second->copy(PINION_COPY_TO_HOST, &seen, shared, 1);
    second->synchronize();
  });
  EXPECT_EQ(behind.wait_for(50ms), std::future_status::timeout);
  resumed.count_down();
  slow.join();
  behind.get();
  before_device_copy = nullptr;
  EXPECT_TRUE(beside.get());
  EXPECT_EQ(seen, 7);
}

// Each copy claims its source first, so threads claim the two buffers in opposite orders.
TEST_F(TwoStreams, ThreadsThatShareBuffersNeitherDeadlockNorMixTheirWrites) {
  constexpr size_t kBytes = size_t{1} << 18U;
  const std::array buffers{upload(Bytes(kBytes)), upload(Bytes(kBytes))};
  const auto count_mixtures = [&](uint8_t thread) {
    const Bytes mine(kBytes, thread);
    Bytes seen(kBytes);
    int mixtures = 0;
    for (int round = 0; round < 10; ++round) {
      const Stream stream(driver, 0);
      for (int step = 0; step < 20; ++step) {
        uint8_t* from = buffers.at(thread % 2);
        uint8_t* to = buffers.at(1 - (thread % 2));
        stream.copy(PINION_COPY_TO_DEVICE, from, mine.data(), kBytes);
        stream.copy(PINION_COPY_ON_DEVICE, to, from, kBytes);
        stream.copy(PINION_COPY_TO_HOST, seen.data(), to, kBytes);
        stream.synchronize();
        mixtures += seen == Bytes(kBytes, seen[0]) ? 0 : 1;
      }
    }
    return mixtures;
  };
  before_device_copy = [] { std::this_thread::yield(); };
  std::vector<std::future<int>> threads(4);
  for (size_t thread = 0; thread < threads.size(); ++thread) {
    threads[thread] = std::async(std::launch::async, count_mixtures, thread);
  }
  for (std::future<int>& mixtures : threads) {
    EXPECT_EQ(mixtures.get(), 0);
  }
  before_device_copy = nullptr;
}

TEST_F(TwoStreams, TimedEventsSpanTheWorkBetweenThemEvenIfMarkersAreStampedEarly) {
  disguise.early_markers = true;
  Event start(driver, 0, /*timed=*/true);
  Event end(driver, 0, /*timed=*/true);
  start.record(*first);
  start.wait();
  {
    const Gate gate(*first);
    end.record(*first);
    std::this_thread::sleep_for(100ms);
  }
  end.wait();
  EXPECT_GT(start.milliseconds_until(end), 90);
}

TEST_F(TwoStreams, AnUntimedEventGivesTheDeviceNoWork) {
  const int before = fills;
  Event(driver, 0).record(*first);
  EXPECT_EQ(fills, before);
  Event(driver, 0, /*timed=*/true).record(*first);
  EXPECT_EQ(fills, before + 1);
}

class TwoDevices : public TwoStreams {
 protected:
  void SetUp() override {
    TwoStreams::SetUp();
    PinionDeviceInfo info{};
    info.struct_size = sizeof(info);
    if (IsSkipped() || api.describe_device(1, &info) != PINION_OK) {
      GTEST_SKIP() << "this needs two devices";
    }
    second = std::make_unique<Stream>(driver, 1);
  }
};

TEST_F(TwoDevices, ABufferBelongsToOneDevice) {
  for (const Stream* stream : {first.get(), second.get()}) {
    cl_uint devices = 0;
    EXPECT_EQ(clGetContextInfo(context_of(*stream), CL_CONTEXT_NUM_DEVICES, sizeof(devices),
                               &devices, nullptr),
              CL_SUCCESS);
    EXPECT_EQ(devices, 1);
  }
  EXPECT_EQ(api.copy(1, nullptr, PINION_COPY_ON_DEVICE, shared, other, 1), PINION_INVALID_ARGUMENT);
  EXPECT_TRUE(error_has("memory of another device"));
}

TEST_F(TwoDevices, AWaitForTheOtherHoldsWithoutBlockingAndOutlivesItsEvent) {
  for (const bool timed : {false, true}) {
    {
      const Gate gate(*first);
      {
        Event event(driver, 0, timed);
        event.record(*first);
        second->wait(event);
      }
      EXPECT_TRUE(is_held_back(*second));
    }
    EXPECT_TRUE(finishes(*second));
  }
}

TEST_F(TwoDevices, WaitsThatRaceWithTheirEventsAllEnd) {
  for (int round = 0; round < 2000; ++round) {
    write(*first, shared);
    second->wait(*first);
    first->wait(*second);
    if (round % 4 == 0) {
      first->synchronize();
    }
  }
  EXPECT_TRUE(finishes(*first));
  EXPECT_TRUE(finishes(*second));
}

TEST_F(OpenCl, ALookupWaitsForAChangeOfItsOwnTableOnly) {
  open_as({});
  uint8_t* changed = upload(cpu_table({10}, 2));
  const PinionHashUpdate append = update_of(changed, 2, {11}, {}, 2);
  const PinionHashLookup held = lookup_of(changed, 2, {11});
  const PinionHashLookup unrelated = lookup_of(upload(cpu_table({10}, 2)), 2, {10});
  const Stream writer(driver, 0);
  const Stream reader(driver, 0);
  {
    const Gate gate(writer);
    ok(hashing().append(0, writer.handle(), &append));
    ok(hashing().lookup(0, reader.handle(), &held));
    ok(hashing().lookup(0, nullptr, &unrelated));
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    EXPECT_FALSE(reader.idle());
  }
  reader.synchronize();
  EXPECT_EQ(download(held.rows, 1), Rows{1});
}

TEST_F(OpenCl, AChangeWaitsForLookupsButAnotherLookupDoesNot) {
  open_as({});
  uint8_t* table = upload(cpu_table({10}, 1));
  // A first launch may take so long to compile that it would look held back.
  const PinionHashUpdate warm_up = update_of(table, 1, {10}, {-1});
  ok(hashing().erase(0, nullptr, &warm_up));
  const PinionHashUpdate erase = update_of(table, 1, {10}, {0});
  const PinionHashLookup early = lookup_of(table, 1, {10});
  const PinionHashLookup beside = lookup_of(table, 1, {10});
  const Stream reader(driver, 0);
  const Stream writer(driver, 0);
  {
    const Gate gate(reader);
    ok(hashing().lookup(0, reader.handle(), &early));
    ok(hashing().lookup(0, nullptr, &beside));
    ok(hashing().erase(0, writer.handle(), &erase));
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    EXPECT_FALSE(writer.idle());
  }
  writer.synchronize();
  EXPECT_EQ(download(early.rows, 1), Rows{0});
}

}  // namespace
}  // namespace pinion::opencl_test
