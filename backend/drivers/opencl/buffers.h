// From device addresses to buffers, and the order of each buffer's uses.
//
// OpenCL leaves it undefined what happens when one queue changes a buffer that another is using,
// even at other offsets, and small tensors share buffers. So a queue waits for the other queues'
// earlier writes to a buffer before it reads it, and for their reads too before it writes. That
// also makes it safe to look keys up while another stream changes the table.
#pragma once

#include <CL/cl.h>

#include <array>
#include <cstdint>
#include <mutex>
#include <vector>

#include "timeline.h"

namespace pinion::drivers::opencl {

struct Location {
  cl_mem buffer = nullptr;
  uint64_t offset = 0;  // in bytes
};

// Translates a device address, or NULL to no buffer. Throws unless `bytes` from there are in one
// allocation of the queue's device. Only a body of on_stream() may call it, and may use the result
// until it ends.
//
// It never waits for the device. But it does wait for the end of another thread's body that uses
// the buffer on another queue, so the caller must not hold a lock that such a body may take.
Location locate(const void* address, uint64_t bytes = 0);

// The same for memory that the work only reads, so that other queues may read it meanwhile.
Location for_reading(const void* address, uint64_t bytes = 0);

// An empty array may have any address, even one that locate() would refuse.
inline const void* unless_empty(const void* address, uint64_t count) {
  return count > 0 ? address : nullptr;
}

// Gives a buffer its range of addresses, and takes it away.
void add_buffer(const void* start, uint64_t bytes, cl_context context, cl_mem handle);
void remove_buffer(const void* start);

struct Buffer;
class SpinLock;

// The calling thread's current call, while it queues work. No marker can be put behind work that is
// not queued yet, so the call claims each buffer that it locates until it ends. No lock is held in
// between: a call that compiles or blocks delays only the calls that conflict with its claims.
class Submission {
 public:
  explicit Submission(Timeline& timeline);
  ~Submission();
  Submission(const Submission&) = delete;
  Submission& operator=(const Submission&) = delete;

  Location locate(uintptr_t address, uint64_t bytes, bool writes);

 private:
  struct Claim {
    Buffer* buffer;
    bool writes;
  };

  // Most calls have no more claims than this. A call's tensors often share buffers, so locate()
  // tries this many of them before it locks.
  static constexpr size_t kFewClaims = 8;

  Claim& claim_at(size_t i) {
    return i < kFewClaims ? first_claims_[i] : later_claims_[i - kFewClaims];
  }

  // These need the lock of the buffers, which take_in_order() unlocks.
  void take(Claim claim);
  void take_in_order(Claim claim, std::unique_lock<SpinLock>& lock);
  void release();

  Timeline& timeline_;
  std::array<Claim, kFewClaims> first_claims_;  // so that most calls allocate nothing
  std::vector<Claim> later_claims_;
  size_t claim_count_ = 0;
};

}  // namespace pinion::drivers::opencl
