// The locks under every table. These run under ThreadSanitizer too, which LibTorch cannot.
#include "backend/runtime/table_locks.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <memory>
#include <numeric>
#include <shared_mutex>
#include <thread>
#include <vector>

#include "backend/hash/cpu_kernels.h"
#include "tests/cpp/expect_error.h"

namespace pinion {
namespace {

template <class Body>
void repeat_on_threads(int threads, int rounds, const Body& body) {
  std::vector<std::jthread> running;
  running.reserve(threads);
  for (int thread = 0; thread < threads; ++thread) {
    running.emplace_back([&body, thread, rounds] {
      for (int round = 0; round < rounds; ++round) {
        body(thread);
      }
    });
  }
}

template <class Body>
bool succeeds_in_child(const Body& body) {
  pause_tables();
  const pid_t child = fork();
  resume_tables();
  if (child == 0) {
    alarm(60);
    _exit(body() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

template <class T>
std::shared_ptr<T> make_in_shared_memory() {
  void* memory =
      mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  return {new (memory) T(), [](T* object) { munmap(object, sizeof(T)); }};
}

// A map of the keys 0, 1, 2 and so on, which follows hash::Map's protocol on plain memory.
class CountingMap {
 public:
  CountingMap() {
    hash::cpu_build({.struct_size = sizeof(PinionHashBuild),
                     .table = (*lines_.get())->data(),
                     .bucket_count = 1,
                     .seed = 7,
                     .keys = nullptr,
                     .count = 0},
                    kCallingThread);
  }

  void add_key() {
    const std::scoped_lock lock(lock_);
    std::shared_ptr<Lines> lines = *lines_.get();
    if (hash::bucket_count_for(size_ + 1) >= lines->size()) {
      const auto old = std::exchange(lines, std::make_shared<Lines>(2 * lines->size()));
      hash::cpu_rehash({.struct_size = sizeof(PinionHashRehash),
                        .table = lines->data(),
                        .bucket_count = lines->size() - 1,
                        .from = old->data(),
                        .from_bucket_count = old->size() - 1},
                       kCallingThread);
    }
    hash::cpu_append({.struct_size = sizeof(PinionHashUpdate),
                      .table = lines->data(),
                      .bucket_count = lines->size() - 1,
                      .keys = &size_,
                      .rows = nullptr,
                      .count = 1,
                      .row_end = size_ + 1},
                     kCallingThread, hash::VectorPath::kPortable);
    lines_.set(lines);
    ++size_;
  }

  [[nodiscard]] int64_t find(uint64_t key) const {
    const std::shared_lock reading(memory_gate());
    const std::shared_ptr<Lines> lines = *lines_.get();
    PinionHashLookup lookup{};
    lookup.table = lines->data();
    lookup.bucket_count = lines->size() - 1;
    lookup.row_count = hash::kMaxKeys;
    lookup.queries = &key;
    return hash::find_row(lookup, 0);
  }

  uint64_t size() {
    const std::scoped_lock lock(lock_);
    const std::scoped_lock again(lock_);
    return size_;
  }

 private:
  using Lines = std::vector<hash::Bucket>;

  Published<std::shared_ptr<Lines>> lines_{std::make_shared<Lines>(2)};
  ChangeLock lock_;
  uint64_t size_ = 0;
};

TEST(TableLocks, LookupsBesideGrowthAndPausesFindEverySettledKey) {
  CountingMap map;
  repeat_on_threads(5, 1500, [&](int thread) {
    if (thread < 2) {
      map.add_key();
    } else if (thread == 2) {
      pause_tables();
      const uint64_t size = map.size();
      EXPECT_EQ(map.find(size), -1);
      resume_tables();
    } else if (const uint64_t size = map.size(); size > 0) {
      EXPECT_EQ(map.find(size - 1), size - 1);
      EXPECT_EQ(map.find(size / 2), size / 2);
    }
  });
  EXPECT_EQ(map.size(), 3000);
}

TEST(TableLocks, NoMemoryMovesUnderAReader) {
  auto memory = std::make_unique<std::vector<int>>(64, 1);
  repeat_on_threads(4, 2000, [&](int thread) {
    if (thread < 2) {
      const std::scoped_lock moving(memory_gate());
      memory = std::make_unique<std::vector<int>>(*memory);
    } else {
      const std::shared_lock reading(memory_gate());
      const std::shared_lock again(memory_gate());  // passes a writer that is waiting
      EXPECT_EQ(std::reduce(memory->begin(), memory->end()), 64);
    }
  });
}

TEST(TableLocks, AForkedChildGetsNoHalfChangeAndNoHeldLock) {
  ChangeLock lock;
  int first = 0;
  int second = 0;
  const std::jthread writer([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const std::scoped_lock changing(lock);
      ++first;
      std::this_thread::yield();
      ++second;
    }
  });
  for (int round = 0; round < 20; ++round) {
    EXPECT_TRUE(succeeds_in_child([&] {
      const std::scoped_lock changing(lock);
      return first == second;
    }));
  }
}

TEST(TableLocks, AProcessMutexHidesTheOwnersHalfChanges) {
  const auto counts = make_in_shared_memory<std::array<std::atomic<int>, 2>>();
  ChangeLock lock;
  lock.set_process_mutex(make_in_shared_memory<ProcessMutex>());
  const std::jthread writer([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const std::scoped_lock changing(lock);
      ++(*counts)[0];
      std::this_thread::yield();
      ++(*counts)[1];
    }
  });
  EXPECT_TRUE(succeeds_in_child([&] {
    bool whole = !lock.owns_process_mutex();
    for (int round = 0; round < 20; ++round) {
      const std::scoped_lock reading(lock);
      whole &= (*counts)[0] == (*counts)[1];
    }
    return whole;
  }));
}

TEST(TableLocks, OnlyTheOwnersDeathWithTheMutexHeldIsAnError) {
  const auto mutex = make_in_shared_memory<ProcessMutex>();
  ChangeLock lock;
  lock.set_process_mutex(mutex);
  const auto die_holding_it = [&](bool as_owner) {
    return succeeds_in_child([&] {
      mutex->owner = as_owner ? getpid() : mutex->owner;
      lock.lock();
      return true;
    });
  };
  ASSERT_TRUE(die_holding_it(false));
  EXPECT_NO_THROW({ const std::scoped_lock taken(lock); });
  ASSERT_TRUE(die_holding_it(true));
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_TRUE(fails_with<std::runtime_error>("died", [&] { lock.lock(); }));
  }
}

}  // namespace
}  // namespace pinion
