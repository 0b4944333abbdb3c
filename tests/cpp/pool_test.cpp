#include <gtest/gtest.h>
#include <pinion/pool.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <new>
#include <random>
#include <thread>
#include <vector>

#include "tests/cpp/expect_error.h"

namespace pinion {
namespace {

constexpr size_t kMiB = size_t{1} << 20U;

// Its work finishes only when the test says so, or when somebody waits for it.
struct FakeStream {
  mutable std::atomic<bool> busy = false;
};

class FakeFence : public Fence {
 public:
  explicit FakeFence(const FakeStream& stream) : stream_(stream) {}
  [[nodiscard]] bool reached() const override { return !stream_.busy; }
  void wait() const override { stream_.busy = false; }

 private:
  const FakeStream& stream_;
};

class FakeSource : public MemorySource {
 public:
  void* allocate(size_t bytes) override {
    if (allocation_throws) {
      throw std::runtime_error("source failed");
    }
    if (held + bytes > capacity) {
      return nullptr;
    }
    held += bytes;
    ++allocations;
    return operator new(bytes, std::align_val_t{Pool::kAlignment});
  }

  void deallocate(void* address, size_t bytes) override {
    held -= bytes;
    operator delete(address, std::align_val_t{Pool::kAlignment});
  }

  std::shared_ptr<Fence> fence(StreamId id) override {
    if (fence_throws) {
      throw std::runtime_error("fence failed");
    }
    const auto& stream = *static_cast<const FakeStream*>(id);
    return stream.busy ? std::make_shared<FakeFence>(stream) : nullptr;
  }

  std::atomic<size_t> held = 0;
  std::atomic<int> allocations = 0;
  size_t capacity = 1024 * kMiB;
  bool allocation_throws = false;
  bool fence_throws = false;
};

class PoolTest : public testing::Test {
 protected:
  void TearDown() override {
    pool.trim();
    EXPECT_EQ(source.held, 0U);
  }

  // Allocates and frees a block that `stream` is still using.
  static void* leave_pending(Pool& pool, size_t bytes, FakeStream& stream) {
    void* address = pool.allocate(bytes);
    stream.busy = true;
    EXPECT_TRUE(pool.record_use(static_cast<char*>(address) + bytes - 1, &stream));
    pool.deallocate(address);
    return address;
  }

  // The address that a request gets now.
  static void* peek(Pool& pool, size_t bytes, StreamId stream = kHostStream) {
    void* address = pool.allocate(bytes, stream);
    pool.deallocate(address);
    return address;
  }

  FakeSource source;
  FakeStream first;
  FakeStream second;
  Pool pool{"test", source};
};

TEST_F(PoolTest, ReusesFreedMemoryWithoutAskingTheSource) {
  EXPECT_EQ(peek(pool, 3 * kMiB), peek(pool, 3 * kMiB));
  EXPECT_EQ(source.allocations, 1);
}

TEST_F(PoolTest, SplitsAndJoinsBlocks) {
  void* whole = peek(pool, 12 * kMiB);
  const std::vector parts{pool.allocate(4 * kMiB), pool.allocate(4 * kMiB),
                          pool.allocate(4 * kMiB)};
  for (const int index : {0, 2, 1}) {
    pool.deallocate(parts[index]);
  }
  EXPECT_EQ(peek(pool, 12 * kMiB), whole);
  EXPECT_EQ(source.allocations, 1);
}

TEST_F(PoolTest, OwnsExactlyItsLiveBlocks) {
  auto* address = static_cast<char*>(pool.allocate(1024));
  void* empty = pool.allocate(0);
  EXPECT_TRUE(pool.owns(empty));
  pool.deallocate(empty);
  EXPECT_TRUE(pool.owns(address));
  EXPECT_TRUE(pool.owns(address + 1023));
  EXPECT_FALSE(pool.owns(address + 1024));
  EXPECT_FALSE(pool.owns(nullptr));
  EXPECT_FALSE(pool.deallocate(address + 1));
  EXPECT_TRUE(pool.deallocate(address));
  EXPECT_FALSE(pool.owns(address));
  EXPECT_FALSE(pool.deallocate(address));
}

TEST_F(PoolTest, AStalledStreamHoldsBackOnlyItsOwnBlocks) {
  const void* stalled = leave_pending(pool, 2 * kMiB, first);
  void* other = leave_pending(pool, 2 * kMiB, second);
  EXPECT_NE(other, stalled);
  second.busy = false;
  EXPECT_EQ(peek(pool, 2 * kMiB), other);
  EXPECT_EQ(pool.stats().active_bytes.current, 2 * kMiB);
}

TEST_F(PoolTest, ABlockWaitsForEveryStreamThatUsedIt) {
  void* address = pool.allocate(2 * kMiB);
  for (FakeStream* stream : {&first, &second}) {
    stream->busy = true;
    pool.record_use(address, stream);
  }
  pool.deallocate(address);
  first.busy = false;
  EXPECT_NE(peek(pool, 2 * kMiB), address);
}

TEST_F(PoolTest, AnotherStreamGetsMemoryOnlyOnceItsOwnerIsIdle) {
  first.busy = true;
  void* address = peek(pool, 2 * kMiB, &first);
  EXPECT_EQ(peek(pool, 2 * kMiB, &first), address);
  void* other = pool.allocate(2 * kMiB, &second);
  EXPECT_NE(other, address);
  first.busy = false;
  EXPECT_EQ(peek(pool, 2 * kMiB, &second), address);
  pool.deallocate(other);
}

TEST_F(PoolTest, ReleasesIdleMemoryBeforeItWaitsAndWaitsBeforeItFails) {
  Pool limited("limited", source, 10 * kMiB);
  leave_pending(limited, 3 * kMiB, first);
  peek(limited, 4 * kMiB);
  peek(limited, 6 * kMiB);
  EXPECT_TRUE(first.busy);
  peek(limited, 10 * kMiB);
  EXPECT_FALSE(first.busy);
  EXPECT_EQ(limited.stats().reserved_bytes.peak, 10 * kMiB);
}

TEST_F(PoolTest, RetriesWhenTheSourceIsFull) {
  source.capacity = 8 * kMiB;
  peek(pool, 1);
  peek(pool, 7 * kMiB);
  EXPECT_EQ(pool.stats().retries, 1U);
}

TEST_F(PoolTest, OutOfMemoryGivesTheNumbersAndLeavesThePoolUsable) {
  Pool limited("limited", source, 10 * kMiB);
  void* live = limited.allocate(6 * kMiB);
  EXPECT_TRUE(fails_with<OutOfMemory>(
      "asked for 5.00 MiB, with 6.00 MiB live, 0 bytes cached and 10.00 MiB allowed",
      [&] { limited.allocate(5 * kMiB); }));
  EXPECT_THROW(pool.allocate(SIZE_MAX), OutOfMemory);
  peek(limited, 4 * kMiB);
  limited.deallocate(live);
}

TEST_F(PoolTest, AFailingSourceCostsNoRoom) {
  Pool limited("limited", source, 4 * kMiB);
  source.allocation_throws = true;
  EXPECT_THROW(limited.allocate(4 * kMiB), std::runtime_error);
  source.allocation_throws = false;
  EXPECT_NE(peek(limited, 4 * kMiB), nullptr);
}

TEST_F(PoolTest, ABlockThatCouldNotBeFencedIsNeitherReusedNorLost) {
  source.fence_throws = true;
  void* address = leave_pending(pool, 2 * kMiB, first);
  EXPECT_THROW(pool.allocate(1), std::runtime_error);
  source.fence_throws = false;
  EXPECT_NE(peek(pool, 2 * kMiB), address);
}

TEST_F(PoolTest, BatchesOfVaryingSizeSettleOnAsManySegmentsAsAreLive) {
  std::mt19937 random(2);
  std::deque<void*> live;
  for (int step = 0; step < 2000; ++step) {
    if (live.size() == 4) {
      pool.deallocate(live.front());
      live.pop_front();
    }
    live.push_back(pool.allocate((7 * kMiB) + (random() % (6 * kMiB))));
  }
  EXPECT_EQ(pool.stats().segments.peak, 4U);
  for (void* address : live) {
    pool.deallocate(address);
  }
}

TEST_F(PoolTest, ChargesAndALowerLimitPushOutTheCacheButNotLiveMemory) {
  peek(pool, 8 * kMiB);
  pool.set_limit(10 * kMiB);
  peek(pool, 8 * kMiB);
  pool.charge(1, 6 * kMiB);
  EXPECT_EQ(source.held, 0U);
  EXPECT_THROW(pool.allocate(5 * kMiB), OutOfMemory);
  EXPECT_THROW(pool.set_limit(5 * kMiB), OutOfMemory);
  pool.refund(1, 6 * kMiB);
  EXPECT_NE(peek(pool, 10 * kMiB), nullptr);
}

TEST_F(PoolTest, RandomUseMatchesAModel) {
  constexpr size_t kLimit = 48 * kMiB;
  Pool limited("limited", source, kLimit);
  std::mt19937 random(1);
  std::map<char*, size_t> live;
  std::map<char*, size_t> pending;  // freed while `first` was busy
  size_t requested = 0;
  const auto overlaps = [](const std::map<char*, size_t>& ranges, const char* begin, size_t size) {
    return std::ranges::any_of(ranges, [&](const auto& range) {
      return begin < range.first + range.second && range.first < begin + size;
    });
  };
  for (int step = 0; step < 20000; ++step) {
    if (random() % 50 == 0) {
      first.busy = false;
    }
    if (live.empty() || random() % 2 == 0) {
      const size_t bytes = 1 + (random() % (size_t{1} << (random() % 24)));
      try {
        auto* address = static_cast<char*>(limited.allocate(bytes));
        ASSERT_EQ(reinterpret_cast<uintptr_t>(address) % Pool::kAlignment, 0U);
        ASSERT_FALSE(overlaps(live, address, bytes));
        ASSERT_FALSE(first.busy && overlaps(pending, address, bytes));
        live[address] = bytes;
        requested += bytes;
      } catch (const OutOfMemory&) {
        ASSERT_EQ(limited.stats().active_bytes.current, limited.stats().allocated_bytes.current);
      }
    } else {
      const auto victim = std::next(live.begin(), static_cast<long>(random() % live.size()));
      if (!first.busy) {
        pending.clear();
      }
      if (random() % 4 == 0) {
        first.busy = true;
        limited.record_use(victim->first, &first);
        pending.insert(*victim);
      }
      ASSERT_TRUE(limited.deallocate(victim->first));
      requested -= victim->second;
      live.erase(victim);
    }
    ASSERT_EQ(limited.stats().requested_bytes.current, requested);
    ASSERT_EQ(limited.stats().reserved_bytes.current, source.held);
    ASSERT_LE(source.held, kLimit);
    const auto [all, small, large] = limited.stats_by_size();
    ASSERT_EQ(small.requested_bytes.current + large.requested_bytes.current, requested);
    ASSERT_EQ(small.reserved_bytes.current + large.reserved_bytes.current, source.held);
    ASSERT_EQ(small.segments.current + large.segments.current, all.segments.current);
    if (step % 100 == 0) {
      std::map<char*, size_t> listed;
      size_t total = 0;
      for (const Block& block : limited.blocks()) {
        total += block.size;
        if (block.state == Block::State::kLive) {
          listed[reinterpret_cast<char*>(block.address)] = block.requested;
        }
      }
      ASSERT_EQ(listed, live);
      ASSERT_EQ(total, source.held);
    }
  }
  for (const auto& [address, bytes] : live) {
    limited.deallocate(address);
  }
}

TEST_F(PoolTest, ThreadsNeverShareABlock) {
  std::vector<std::jthread> threads;
  for (int id = 1; id <= 4; ++id) {
    threads.emplace_back([&, id] {
      std::mt19937 random(id);
      for (int step = 0; step < 1000; ++step) {
        const size_t bytes = 1 + (random() % 5000);
        auto* address = static_cast<char*>(pool.allocate(bytes, id % 2 == 0 ? &first : &second));
        std::memset(address, id, bytes);
        if (step % 100 == 0) {
          pool.trim();
        }
        std::this_thread::yield();
        EXPECT_EQ(std::count(address, address + bytes, id), static_cast<long>(bytes));
        pool.deallocate(address);
      }
    });
  }
}

}  // namespace
}  // namespace pinion
