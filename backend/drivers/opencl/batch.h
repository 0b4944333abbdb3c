// One launch for the requests of many tables. batch.cl is the kernels' side.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "kernel.h"

namespace pinion::drivers::opencl {

// The buffers that one launch's jobs use.
class Places {
 public:
  // Every device takes 1,024 bytes of arguments.
  static constexpr size_t kBuffers = 96;

  // As in batch.cl.
  uint64_t operator()(void* address) { return (*this)(locate(address)); }
  uint64_t operator()(Location location) {
    if (location.buffer == nullptr) {
      return UINT64_MAX;
    }
    const auto number =
        static_cast<uint64_t>(std::ranges::find(buffers, location.buffer) - buffers.begin());
    if (number == buffers.size()) {
      buffers.push_back(location.buffer);
    }
    return number << 56U | location.offset;
  }

  std::vector<cl_mem> buffers;
};

// describe(request, places) returns the number of a request's items, and its job: a struct that the
// kernel's source has too. Another launch is needed only when the buffers are too many.
template <class Request, class Describe>
void launch_batch(const Queue& queue, Kernel& kernel, std::span<const Request* const> requests,
                  const Describe& describe) {
  while (!requests.empty()) {
    Places places;
    std::vector<uint64_t> starts{0};
    std::vector<uint64_t> jobs;
    for (; !requests.empty(); requests = requests.subspan(1)) {
      const size_t known = places.buffers.size();
      const auto [count, job] = describe(*requests[0], places);
      if (places.buffers.size() > Places::kBuffers) {
        places.buffers.resize(known);
        break;
      }
      if (count > 0) {
        static_assert(sizeof(job) % sizeof(uint64_t) == 0);
        starts.push_back(starts.back() + count);
        jobs.resize(jobs.size() + (sizeof(job) / sizeof(uint64_t)));
        std::memcpy(&*(jobs.end() - (sizeof(job) / sizeof(uint64_t))), &job, sizeof(job));
      }
    }
    if (const uint64_t job_count = starts.size() - 1; job_count > 0) {
      jobs.insert(jobs.begin(), starts.begin(), starts.end());
      const Owned<cl_mem> list =
          make_buffer(queue.device, jobs.size() * sizeof(uint64_t), jobs.data());
      places.buffers.resize(Places::kBuffers);
      places.buffers.push_back(list.get());
      const auto argument = [](const cl_mem& buffer) {
        return Kernel::Argument{static_cast<const void*>(&buffer), sizeof(cl_mem)};
      };
      std::vector<Kernel::Argument> arguments{argument(places.buffers.back()),
                                              {&job_count, sizeof(job_count)}};
      std::transform(places.buffers.begin(), places.buffers.end() - 1,
                     std::back_inserter(arguments), argument);
      kernel.enqueue(queue, items(starts.back()), arguments);
    }
  }
}

}  // namespace pinion::drivers::opencl
