#include "backend/torch/guard.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <utility>

#include "backend/torch/compat.h"
#include "backend/torch/process_state.h"
#include "backend/torch/race_check.h"
#include "backend/torch/stand_in.h"
#include "backend/torch/sync_check.h"

namespace pinion {
namespace {

thread_local c10::DeviceIndex current_device = 0;
thread_local std::array<c10::StreamId, Runtime::kMaxDevices> current_streams{};

c10::Stream make_stream(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, device, id);
}

// PyTorch's events are null until first recorded.
const Event& to_event(void* event) {
  runtime();  // throws in a forked child, where waiting would never end
  return *static_cast<const Event*>(event);
}

void synchronize(const Stream& stream) {
  stream.synchronize();
  stream.wake();
}

std::atomic<void (*)(c10::Device)> device_synchronizer = nullptr;
std::atomic<stand_in::StreamListener> stream_listener = nullptr;

void announce(std::string_view call, std::optional<c10::Stream> stream, const void* event) {
  if (const auto listener = stream_listener.load(std::memory_order_relaxed)) {
    listener(call, stream, event);
  }
}

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  [[nodiscard]] c10::DeviceType type() const override { return kDeviceType; }

  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(installed_runtime()->device_count());
  }

  [[nodiscard]] c10::Device getDevice() const override { return {kDeviceType, current_device}; }

  void setDevice(c10::Device device) const override {
    current_device = resolve_device(device.index()).index();
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index() && device.index() < deviceCount()) {
      current_device = device.index();
    }
  }

  [[nodiscard]] c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  // The dtypes that tensors can be converted to and from. The others only name a pattern of bits.
  [[nodiscard]] c10::DeviceCapability getDeviceCapability(c10::Device device) const override {
    resolve_device(device.index());
    c10::DeviceCapability capability;
    capability.capability_data.capability_bits = 0;
    for (uint16_t index = 0; index < c10::NumScalarTypes; ++index) {
      const auto type = static_cast<c10::ScalarType>(index);
      const bool whole_bytes = c10::isIntegralType(type, /*includeBool=*/true) ||
                               c10::isComplexType(type) ||
                               (c10::isFloatingType(type) && type != c10::kFloat4_e2m1fn_x2);
      capability.capability_data.capability_bits |= uint64_t{whole_bytes} << index;
    }
    return capability;
  }

  [[nodiscard]] c10::Stream getStream(c10::Device device) const override {
    device = resolve_device(device.index());
    return make_stream(device, current_streams[device.index()]);
  }

  [[nodiscard]] c10::Stream getDefaultStream(c10::Device device) const override {
    return make_stream(resolve_device(device.index()), Device::kDefaultStream);
  }

  [[nodiscard]] c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    device = resolve_device(device.index());
    const int64_t id = runtime().device(device.index()).next_side_stream();
    race_check::stream_created(device, id);
    return make_stream(device, id);
  }

  [[nodiscard]] c10::Stream getStreamFromGlobalPool(c10::Device device,
                                                    bool /*high_priority*/) const override {
    device = resolve_device(device.index());
    return make_stream(device, runtime().device(device.index()).next_internal_stream());
  }

  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Device device = resolve_device(stream.device_index());
    return make_stream(device, std::exchange(current_streams[device.index()], stream.id()));
  }

  [[nodiscard]] void* getStreamNativeHandle(c10::Stream stream) const override {
    return to_stream(stream).handle();
  }

  [[nodiscard]] bool queryStream(const c10::Stream& stream) const override {
    announce("query", stream, nullptr);
    const bool idle = to_stream(stream).idle();
    return race_check::active() ? race_check::answer_stream_query(&to_stream(stream), idle) : idle;
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    announce("synchronize", stream, nullptr);
    synchronize(to_stream(stream));
    if (race_check::active()) {
      race_check::stream_awaited(kHostStream, &to_stream(stream));
    }
  }

  void synchronizeDevice(const c10::DeviceIndex index) const override {
    announce("synchronize", std::nullopt, nullptr);
    const c10::Device device = resolve_device(index);
    for (const Stream* stream : runtime().device(device.index()).streams()) {
      synchronize(*stream);
    }
    if (const auto others = device_synchronizer.load()) {
      others(device);
    }
    if (race_check::active()) {
      race_check::device_awaited(device);
    }
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex event_device,
              const c10::EventFlag flag) const override {
    TORCH_CHECK(event_device == -1 || event_device == stream.device_index(),
                "Event.record: the event belongs to device ", static_cast<int>(event_device),
                " and the stream to ", stream.device(), "; use one event for each device");
    const Stream& target = to_stream(stream);
    if (*event == nullptr) {
      *event = new Event(target.driver(), target.device(), compat::wants_timing(flag));
    }
    announce("record", stream, *event);
    static_cast<Event*>(*event)->record(target);
    if (race_check::active()) {
      race_check::event_recorded(*event, &target);
    }
  }

  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) {
      announce("wait", stream, event);
      to_stream(stream).wait(to_event(event));
      if (race_check::active()) {
        race_check::event_awaited(&to_stream(stream), event);
      }
    }
  }

  bool queryEvent(void* event) const override {
    if (event == nullptr) {
      return true;
    }
    announce("query", std::nullopt, event);
    const bool reached = to_event(event).reached();
    return race_check::active() ? race_check::answer_event_query(event, reached) : reached;
  }

  void synchronizeEvent(void* event) const override {
    if (event != nullptr) {
      announce("synchronize", std::nullopt, event);
      to_event(event).wait();
      if (race_check::active()) {
        race_check::event_awaited(kHostStream, event);
      }
    }
  }

  double elapsedTime(void* start, void* end, const c10::DeviceIndex /*index*/) const override {
    TORCH_CHECK(start != nullptr && end != nullptr, "Event.elapsed_time: record both events first");
    return to_event(start).milliseconds_until(to_event(end));
  }

  void destroyEvent(void* event, const c10::DeviceIndex /*index*/) const noexcept override {
    if (event != nullptr && race_check::active()) {
      race_check::event_destroyed(event);
    }
    if (!in_forked_child()) {
      delete static_cast<Event*>(event);
    }
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    c10::getDeviceAllocator(kDeviceType)->recordStream(data, stream);
  }
};

}  // namespace

c10::Device resolve_device(c10::DeviceIndex index) {
  if (index < 0) {
    return {kDeviceType, current_device};
  }
  // Not runtime(): naming a device is harmless in a forked child, and guards do it in destructors.
  const int32_t count = installed_runtime()->device_count();
  TORCH_CHECK(index < count, "there is no device ", c10::Device(kDeviceType, index), ": ", count,
              " device(s) are registered, numbered from 0");
  return {kDeviceType, index};
}

const Stream& current_stream(c10::Device device) {
  if (sync_check::active()) {
    sync_check::throw_refusal();
  }
  Device& owner = runtime().device(device.index());
  return owner.stream(current_streams[device.index()]);
}

const Stream& to_stream(const c10::Stream& stream) {
  TORCH_CHECK(stream.device_type() == kDeviceType, "expected a stream of ",
              c10::Device(kDeviceType), ", but got one of ", stream.device());
  return runtime().device(stream.device_index()).stream(stream.id());
}

void on_device_synchronize(void (*wait)(c10::Device)) {
  device_synchronizer = wait;
}

void stand_in::listen_to_streams(StreamListener listener) {
  stream_listener = listener;
}

bool stand_in::is_capturing() noexcept {
  return stream_listener != nullptr;
}

void install_guard() {
  c10::impl::registerDeviceGuard(kDeviceType, new Guard);
}

}  // namespace pinion
