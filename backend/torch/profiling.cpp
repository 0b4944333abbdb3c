#include "backend/torch/profiling.h"

#include <c10/core/Allocator.h>
#include <c10/util/ApproximateClock.h>
#include <torch/csrc/profiler/stubs/base.h>

#include <algorithm>
#include <memory>
#include <optional>

#include "backend/torch/guard.h"
#include "backend/torch/process_state.h"

namespace pinion {
namespace {

using Mark = torch::profiler::impl::ProfilerVoidEventStub;

struct Moment {
  int64_t host_ns;
  std::optional<Event> event{};
  int32_t device = -1;
};

// Where the CPU's kernels work on the device's memory, the host's clock times them. Events would
// put work on the streams, which each operator would then wait for.
class Clock final : public torch::profiler::impl::ProfilerStubs {
 public:
  void record(c10::DeviceIndex* device, Mark* mark, int64_t* cpu_ns) const override {
    const auto now = std::make_shared<Moment>(c10::getTime());
    *mark = now;
    if (cpu_ns != nullptr) {
      *cpu_ns = now->host_ns;
    }
    if (in_forked_child()) {
      return;
    }
    const c10::Device current = resolve_device();
    if (device != nullptr) {
      *device = current.index();
    }
    const Driver& driver = runtime().driver();
    if (is_opaque(current) && driver.asynchronous() && driver.api().event_elapsed != nullptr) {
      now->event.emplace(driver, current.index(), /*timed=*/true).record(current_stream(current));
      now->device = int32_t{current.index()};
    }
  }

  // In microseconds.
  float elapsed(const Mark* start, const Mark* end) const override {
    const auto& from = *static_cast<const Moment*>(start->get());
    const auto& to = *static_cast<const Moment*>(end->get());
    if (from.event && to.event && from.device == to.device) {
      from.event->wait();
      to.event->wait();
      try {
        return static_cast<float>(std::max(from.event->milliseconds_until(*to.event), 0.0) * 1000);
      } catch (const DriverError& error) {
        if (error.status() != PINION_UNSUPPORTED) {
          throw;
        }
      }
    }
    return static_cast<float>(to.host_ns - from.host_ns) / 1000;
  }

  [[nodiscard]] bool enabled() const override { return true; }

  void onEachDevice(std::function<void(int)> visit) const override {
    for (int32_t index = 0; index < runtime().device_count(); ++index) {
      visit(index);
    }
  }

  void synchronize() const override { runtime().device(resolve_device().index()).synchronize(); }

  // These are for a vendor's own tracer, and drivers have none.
  void mark(const char* /*name*/) const override {}
  void rangePush(const char* /*name*/) const override {}
  void rangePop() const override {}
};

}  // namespace

void report_memory(c10::Device device, void* address, int64_t bytes) {
  const PoolStats stats = installed_runtime()->devices()[device.index()]->pool().stats();
  c10::reportMemoryUsageToProfiler(address, bytes, stats.allocated_bytes.current,
                                   stats.reserved_bytes.current, device);
}

void install_profiler_clock() {
  torch::profiler::impl::registerPrivateUse1Methods(new Clock);
}

}  // namespace pinion
