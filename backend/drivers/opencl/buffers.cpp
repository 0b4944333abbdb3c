#include "buffers.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <map>
#include <span>
#include <thread>

namespace pinion::drivers::opencl {

struct Buffer {
  // One queue's uses of one kind. They stay listed until they are known to have finished.
  struct Use {
    Timeline* timeline;
    bool writes;
    uint32_t claims = 0;     // by calls that are still queuing work
    uint64_t last_call = 0;  // the latest of those that have ended

    [[nodiscard]] bool conflicts_with(const Timeline& other, bool other_writes) const {
      return timeline != &other && (writes || other_writes);
    }
  };

  [[nodiscard]] bool contains(uintptr_t address, uint64_t count) const {
    return address - start <= bytes && count <= bytes - (address - start);
  }

  Use& use_by(Timeline& timeline, bool writes) {
    const auto found = std::ranges::find_if(
        uses, [&](const Use& use) { return use.timeline == &timeline && use.writes == writes; });
    return found != uses.end() ? *found : uses.emplace_back(Use{&timeline, writes});
  }

  const uintptr_t start;
  const uint64_t bytes;
  cl_context context;
  cl_mem handle;
  std::vector<Use> uses{};
};

// A launch locks briefly for each buffer, and again when it ends. A std::mutex needs a second
// atomic instruction to unlock, which makes the driver's share of a launch much larger.
class SpinLock {
 public:
  void lock() {
    while (held_.exchange(true, std::memory_order_acquire)) {
      std::this_thread::yield();
    }
  }

  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_ = false;
};

namespace {

struct Buffers {
  SpinLock mutex;  // guards the rest and each buffer's uses, and is never held in an OpenCL call
  std::condition_variable_any released;
  int waiting = 0;  // calls that wait for `released`
  std::map<uintptr_t, Buffer, std::greater<>> by_start;
};

// Is never destroyed, as memory may be freed after main().
Buffers& buffers() {
  static auto& all = *new Buffers;
  return all;
}

thread_local Submission* current_submission = nullptr;

Location locate_in_current(const void* address, uint64_t bytes, bool writes) {
  if (address == nullptr) {
    return {};
  }
  if (current_submission == nullptr) {
    throw Failure(PINION_ERROR, "a device address was located outside on_stream()");
  }
  return current_submission->locate(reinterpret_cast<uintptr_t>(address), bytes, writes);
}

}  // namespace

Location locate(const void* address, uint64_t bytes) {
  return locate_in_current(address, bytes, /*writes=*/true);
}

Location for_reading(const void* address, uint64_t bytes) {
  return locate_in_current(address, bytes, /*writes=*/false);
}

void add_buffer(const void* start, uint64_t bytes, cl_context context, cl_mem handle) {
  const auto number = reinterpret_cast<uintptr_t>(start);
  const std::scoped_lock lock(buffers().mutex);
  buffers().by_start.emplace(number, Buffer{number, bytes, context, handle});
}

void remove_buffer(const void* start) {
  const std::scoped_lock lock(buffers().mutex);
  buffers().by_start.erase(reinterpret_cast<uintptr_t>(start));
}

Submission::Submission(Timeline& timeline) : timeline_(timeline) {
  if (current_submission != nullptr) {  // it could wait for the outer call's claims for ever
    throw Failure(PINION_ERROR, "on_stream() was called inside on_stream()");
  }
  current_submission = this;
}

Submission::~Submission() {
  current_submission = nullptr;
  const std::scoped_lock lock(buffers().mutex);
  release();
}

Location Submission::locate(uintptr_t address, uint64_t bytes, bool writes) {
  for (const Claim& claim : std::span(first_claims_).first(std::min(claim_count_, kFewClaims))) {
    if (claim.buffer->contains(address, bytes) && (claim.writes || !writes)) {
      return {claim.buffer->handle, address - claim.buffer->start};
    }
  }
  Buffers& all = buffers();
  std::unique_lock lock(all.mutex);
  const auto found = all.by_start.lower_bound(address);
  if (found == all.by_start.end() || !found->second.contains(address, bytes)) {
    throw Failure(PINION_INVALID_ARGUMENT,
                  "an address range is not inside one allocation of device memory");
  }
  Buffer& buffer = found->second;
  if (buffer.context != timeline_.context()) {
    throw Failure(PINION_INVALID_ARGUMENT,
                  "an address is in the memory of another device. Copy the data to this one first");
  }
  if (std::ranges::none_of(buffer.uses, [&](const Buffer::Use& use) {
        return use.conflicts_with(timeline_, writes);
      })) {
    take({&buffer, writes});
  } else {
    take_in_order({&buffer, writes}, lock);
  }
  return {buffer.handle, address - buffer.start};
}

void Submission::take(Claim claim) {
  Buffer::Use& use = claim.buffer->use_by(timeline_, claim.writes);
  if (claim_count_ >= kFewClaims) {
    later_claims_.emplace_back();
  }
  claim_at(claim_count_++) = claim;
  ++use.claims;
}

void Submission::take_in_order(Claim claim, std::unique_lock<SpinLock>& lock) {
  const auto is_contested = [&](Claim wanted) {
    return std::ranges::any_of(wanted.buffer->uses, [&](const Buffer::Use& use) {
      return use.claims > 0 && use.conflicts_with(timeline_, wanted.writes);
    });
  };
  std::vector wanted{claim};
  if (is_contested(claim)) {
    // A call that kept its claims while it waited could deadlock with another. It takes them again,
    // as its body may still use what it located.
    for (size_t i = 0; i < claim_count_; ++i) {
      wanted.push_back(claim_at(i));
    }
    release();
    Buffers& all = buffers();
    ++all.waiting;
    all.released.wait(lock, [&] { return std::ranges::none_of(wanted, is_contested); });
    --all.waiting;
  }

  std::vector<Buffer::Use> earlier;
  for (const Claim& one : wanted) {
    std::erase_if(one.buffer->uses, [](const Buffer::Use& use) {
      return use.claims == 0 && use.timeline->known_finished(use.last_call);
    });
    std::ranges::copy_if(
        one.buffer->uses, std::back_inserter(earlier),
        [&](const Buffer::Use& use) { return use.conflicts_with(timeline_, one.writes); });
    take(one);
  }
  lock.unlock();
  for (const Buffer::Use& use : earlier) {
    timeline_.wait_on(use.timeline->marker_behind(use.last_call));
  }
}

void Submission::release() {
  const uint64_t call = timeline_.count_call();
  while (claim_count_ > 0) {
    const Claim claim = claim_at(--claim_count_);
    Buffer::Use& use = claim.buffer->use_by(timeline_, claim.writes);
    --use.claims;
    use.last_call = call;
  }
  later_claims_.clear();
  if (Buffers& all = buffers(); all.waiting > 0) {
    all.released.notify_all();
  }
}

}  // namespace pinion::drivers::opencl
