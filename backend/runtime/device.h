// One of a driver's devices, with its streams and its memory pool.
#pragma once

#include <pinion/pool.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "backend/runtime/driver.h"
#include "backend/runtime/driver_memory.h"
#include "backend/runtime/internal_api.h"
#include "backend/runtime/stream.h"

namespace pinion {

class Device {
 public:
  static constexpr int64_t kDefaultStream = 0;
  // PyTorch never says when it is done with a stream, so a fixed set is handed out in turn.
  static constexpr int64_t kSideStreams = 32;
  // As many again are for futures and caches, so that they share none with the program.
  static constexpr int64_t kStreams = 1 + (2 * kSideStreams);

  Device(const Driver& driver, int32_t index, size_t memory_limit);

  [[nodiscard]] PINION_INTERNAL std::string name() const;
  [[nodiscard]] bool cpu_addressable() const {
    return (info_.flags & PINION_DEVICE_CPU_ADDRESSABLE) != 0;
  }
  // The smaller of the device's size and the limit; 0 if neither is known.
  [[nodiscard]] size_t usable_bytes() const;

  Pool& pool() { return pool_; }

  // Creates the stream on first use. It lives as long as the device.
  PINION_INTERNAL const Stream& stream(int64_t id);
  // Like stream(), for the handle of a stream that Pinion does not own.
  const Stream& borrow(PinionStream* handle);
  // The stream's id, or -1 if stream() did not create it.
  [[nodiscard]] int64_t id_of(const Stream& stream) const;
  // The streams created so far.
  [[nodiscard]] std::vector<const Stream*> streams() const;
  int64_t next_side_stream();
  int64_t next_internal_stream();
  void synchronize() const;

 private:
  const Driver& driver_;
  int32_t index_;
  PinionDeviceInfo info_{};

  std::mutex mutex_;  // guards borrowed_, owned_, and changes to streams_
  std::map<PinionStream*, Stream> borrowed_;
  std::array<std::unique_ptr<Stream>, kStreams> owned_;
  std::array<std::atomic<const Stream*>, kStreams> streams_{};
  std::atomic<int64_t> side_streams_given_ = 0;
  std::atomic<int64_t> internal_streams_given_ = 0;

  DriverMemory memory_;
  Pool pool_;  // last, as it waits for the streams when destroyed
};

}  // namespace pinion
