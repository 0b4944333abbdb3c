// Measures the pinned pool beside PyTorch's allocator, in one run. See docs/benchmarks.md.
#include <sched.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <fstream>
#include <random>
#include <string>
#include <vector>

#include "backend/runtime/pinned_space.h"
#include "backend/runtime/runtime.h"
#include "benchmarks/host_allocators.h"

namespace pinion::bench {
namespace {

constexpr double kMiB = 1U << 20U;

// Pinion, PyTorch's default, PyTorch's exact sizes. NaN where there is no figure.
using Figures = std::array<double, 3>;

template <class Action>
double seconds(const Action& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void stay_on_this_core() {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  CPU_SET(sched_getcpu(), &cores);
  sched_setaffinity(0, sizeof(cores), &cores);
}

void show(const char* label, const Figures& figures, const char* target, bool met) {
  std::printf("%-52s", label);
  for (const double figure : figures) {
    if (std::isnan(figure)) {
      std::printf("%10s", "-");
    } else {
      std::printf("%10.2f", figure);
    }
  }
  std::printf("  %-14s%s\n", target, met ? "met" : "MISSED");
}

class Bench {
 public:
  explicit Bench(int rounds) : rounds_(rounds) {}

  void footprints() {
    const Figures overhead = each([&]<class Allocator> {
      std::mt19937 random(1);
      double requested = 0;
      double reserved = 0;
      for (int sample = 0; sample < 50 * rounds_; ++sample) {
        const double bytes =
            std::floor(kMiB * std::exp2(std::uniform_real_distribution<>(0, 10)(random)));
        requested += bytes;
        reserved += reserved_for<Allocator>(bytes);
      }
      return 100 * ((reserved / requested) - 1);
    });
    show("Overhead, 1 MiB to 1 GiB log-uniform (%)", overhead, "<= 3", overhead[0] <= 3);

    const Figures awkward =
        each([&]<class Allocator> { return reserved_for<Allocator>(129.5 * kMiB) / kMiB; });
    show("Reserved for 129.5 MiB (MiB)", awkward, "<= 132", awkward[0] <= 132);

    const Figures peak = each([&]<class Allocator> { return batches_in_flight<Allocator>(); });
    show("Peak reserved / peak live, 4 x 48 MiB +- 30%", peak, "<= 1.35", peak[0] <= 1.35);
  }

  void warm_allocations() {
    const auto report = [&](const char* label, const std::vector<size_t>& sizes, size_t live) {
      std::array<std::vector<double>, 3> series;
      for (int round = 0; round < rounds_; ++round) {
        const Figures times =
            each([&]<class Allocator> { return warm_nanoseconds<Allocator>(sizes, live); });
        for (size_t i = 0; i < times.size(); ++i) {
          series[i].push_back(times[i]);
        }
      }
      const Figures times{median(series[0]), median(series[1]),
                          has_exact_sizes_ ? median(series[2]) : NAN};
      show(label, times, "<= PyTorch's", times[0] <= std::fmin(times[1], times[2]));
    };
    std::mt19937 random(3);
    const auto random_sizes = [&](size_t count) {
      std::vector<size_t> sizes(count);
      std::ranges::generate(
          sizes, [&] { return std::exp2(std::uniform_real_distribution<>(8, 24)(random)); });
      return sizes;
    };
    report("Warm allocate and free, one size (ns)", {size_t{48} << 20U}, 1);
    report("  8 sizes that recur, 8 live (ns)", random_sizes(8), 8);
    report("  sizes that vary from 256 B to 16 MiB, 4 live (ns)", random_sizes(4000), 4);
  }

  void copies() {
    stay_on_this_core();  // the stream's thread inherits that; two cores may differ in speed
    const size_t bytes = size_t{rounds_ > 1 ? 256U : 8U} << 20U;
    PinnedSpace pinned(runtime_.driver());
    Device& device = runtime_.device(0);
    const Stream& stream = device.stream(Device::kDefaultStream);
    void* from = std::memset(pinned.allocate(bytes), 1, bytes);
    void* to = std::memset(device.pool().allocate(bytes, &stream), 0, bytes);
    std::vector<double> ratios;
    for (int round = 0; round < rounds_; ++round) {
      const double plain = seconds([&] { std::memcpy(to, from, bytes); });
      ratios.push_back(100 * plain / seconds([&] {
                         stream.copy(PINION_COPY_TO_DEVICE, to, from, bytes);
                         stream.synchronize();
                       }));
    }
    show("Large copy on a stream (% of memcpy's speed)", {median(ratios), NAN, NAN}, ">= 90",
         median(ratios) >= 90);
    pinned.pool().deallocate(from);
    device.pool().deallocate(to);
  }

  void trim() {
    PinnedSpace pinned(runtime_.driver());
    const auto use = [&] {
      std::vector<void*> blocks;
      for (const size_t bytes : {100UL, 5000000UL, 70000UL, 60000000UL}) {
        blocks.push_back(std::memset(pinned.allocate(bytes), 1, bytes));
      }
      for (void* block : blocks) {
        pinned.pool().deallocate(block);
      }
    };
    const double locked = status_mib("VmLck:");
    const double resident = status_mib("RssAnon:");
    use();
    pinned.trim();
    const double more_locked = status_mib("VmLck:") - locked;
    const double more_resident = status_mib("RssAnon:") - resident;
    show("Locked after a trim, above the start (MiB)", {more_locked, NAN, NAN}, "0",
         more_locked == 0);
    show("Resident after a trim, above the start (MiB)", {more_resident, NAN, NAN}, "0.0",
         more_resident < 0.05);
  }

 private:
  template <class Measure>
  Figures each(const Measure& measure) {
    return {measure.template operator()<PinionAllocator>(),
            measure.template operator()<TorchAllocator<false>>(),
            has_exact_sizes_ ? measure.template operator()<TorchAllocator<true>>() : NAN};
  }

  bool probe_exact_sizes() {
    CountedMemory memory(runtime_.driver());
    TorchAllocator<true> allocator(memory);
    allocator.free(allocator.allocate(1));
    return allocator.has_exact_sizes();
  }

  template <class Allocator>
  double reserved_for(double bytes) {
    CountedMemory memory(runtime_.driver());
    Allocator allocator(memory);
    allocator.free(allocator.allocate(static_cast<size_t>(bytes)));
    return static_cast<double>(memory.reserved.peak);
  }

  template <class Allocator>
  double batches_in_flight() {
    CountedMemory memory(runtime_.driver());
    Allocator allocator(memory);
    std::mt19937 random(2);
    std::deque<std::pair<void*, size_t>> flying;
    Gauge live;
    for (int batch = 0; batch < 50 * rounds_ || !flying.empty(); ++batch) {
      if (flying.size() == 4 || batch >= 50 * rounds_) {
        allocator.free(flying.front().first);
        live.remove(flying.front().second);
        flying.pop_front();
      }
      if (batch < 50 * rounds_) {
        const auto bytes =
            static_cast<size_t>(48 * kMiB * std::uniform_real_distribution<>(0.7, 1.3)(random));
        flying.emplace_back(allocator.allocate(bytes), bytes);
        live.add(bytes);
      }
    }
    return static_cast<double>(memory.reserved.peak) / static_cast<double>(live.peak);
  }

  // Goes round the sizes, `live` at a time: allocates them all, and then frees them.
  template <class Allocator>
  double warm_nanoseconds(const std::vector<size_t>& sizes, size_t live) {
    constexpr size_t kAllocations = 40000;
    CountedMemory memory(runtime_.driver());
    Allocator allocator(memory);
    std::vector<void*> handles(live);
    const auto run = [&] {
      for (size_t done = 0, next = 0; done < kAllocations; done += live) {
        for (void*& handle : handles) {
          handle = allocator.allocate(sizes[next]);
          next = next + 1 == sizes.size() ? 0 : next + 1;
        }
        for (void* handle : handles) {
          allocator.free(handle);
        }
      }
    };
    run();
    return 1e9 * seconds(run) / kAllocations;
  }

  static double status_mib(const std::string& field) {
    std::ifstream status("/proc/self/status");
    std::string word;
    while (status >> word && word != field) {
    }
    double kib = NAN;
    status >> kib;
    return kib / 1024;
  }

  int rounds_;
  Runtime runtime_{Driver::load("host"), {}};
  bool has_exact_sizes_ = probe_exact_sizes();
};

}  // namespace
}  // namespace pinion::bench

int main(int argc, char** argv) try {
  const bool quick = argc > 1 && std::string(argv[1]) == "--quick";
  pinion::bench::Bench bench(quick ? 1 : 21);
  std::printf(
      "\nThe pinned pool beside PyTorch's, with its default and its exact-size settings.\n");
  std::printf("%-52s%10s%10s%10s  %s\n", "", "Pinion", "Default", "Exact", "Target");
  bench.footprints();
  bench.copies();  // starts a thread, without which the C library's locks are unrealistically cheap
  bench.warm_allocations();
  bench.trim();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
