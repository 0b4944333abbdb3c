#include "backend/runtime/device.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace pinion {

Device::Device(const Driver& driver, int32_t index, size_t memory_limit)
    : driver_(driver),
      index_(index),
      info_(driver.describe(index)),
      memory_(driver, index, PINION_MEMORY_DEVICE),
      pool_("Pinion device " + std::to_string(index), memory_, memory_limit) {}

std::string Device::name() const {
  return {info_.name, strnlen(info_.name, sizeof(info_.name))};
}

size_t Device::usable_bytes() const {
  if (info_.total_bytes == 0) {
    return pool_.limit() == Pool::kNoLimit ? 0 : pool_.limit();
  }
  return std::min<size_t>(info_.total_bytes, pool_.limit());
}

const Stream& Device::stream(int64_t id) {
  if (id < 0 || id >= kStreams) {
    throw std::invalid_argument("Pinion has no stream with id " + std::to_string(id));
  }
  if (const Stream* stream = streams_[id].load(std::memory_order_acquire)) {
    return *stream;
  }
  const std::scoped_lock lock(mutex_);
  if (!owned_[id]) {
    owned_[id] = std::make_unique<Stream>(driver_, index_);
    streams_[id].store(owned_[id].get(), std::memory_order_release);
  }
  return *owned_[id];
}

const Stream& Device::borrow(PinionStream* handle) {
  const std::scoped_lock lock(mutex_);
  return borrowed_.try_emplace(handle, driver_, index_, handle).first->second;
}

int64_t Device::next_side_stream() {
  return 1 + (side_streams_given_++ % kSideStreams);
}

int64_t Device::next_internal_stream() {
  return 1 + kSideStreams + (internal_streams_given_++ % kSideStreams);
}

int64_t Device::id_of(const Stream& stream) const {
  const auto found = std::ranges::find_if(streams_, [&](auto& slot) { return slot == &stream; });
  return found != streams_.end() ? found - streams_.begin() : -1;
}

std::vector<const Stream*> Device::streams() const {
  std::vector<const Stream*> created;
  for (const auto& slot : streams_) {
    if (const Stream* stream = slot.load(std::memory_order_acquire)) {
      created.push_back(stream);
    }
  }
  return created;
}

void Device::synchronize() const {
  for (const Stream* stream : streams()) {
    stream->synchronize();
  }
}

}  // namespace pinion
