// Gives torch.profiler the driver's kernels and queued copies, timed on the device. PyTorch's
// tracing library, Kineto, takes them from a plug-in.
#include <kineto/libkineto.h>
#include <kineto/output_base.h>
#include <kineto/time_since_epoch.h>

#include <chrono>
#include <cmath>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "backend/torch/process_state.h"
#include "backend/torch/profiling.h"

namespace pinion {
namespace {

int64_t trace_time() {
  return libkineto::timeSinceEpoch(std::chrono::system_clock::now());
}

// A point in a stream's work. Without timed events it is when the host got there, which is right
// for a driver without streams.
struct Stamp {
  explicit Stamp(const Stream& stream) {
    if (stream.driver().asynchronous() && stream.driver().api().event_elapsed != nullptr) {
      event = std::make_unique<Event>(stream.driver(), stream.device(), /*timed=*/true);
      event->record(stream);
    }
  }

  // `origin` was reached on the same device at its host time.
  [[nodiscard]] int64_t time(const Stamp& origin) const {
    if (!event) {
      return host_time;
    }
    event->wait();
    return origin.host_time + std::llround(origin.event->milliseconds_until(*event) * 1e6);
  }

  std::unique_ptr<Event> event;
  int64_t host_time = trace_time();
};

struct Work {
  std::string name;
  const Stream* stream;  // only compared
  int32_t device;
  uint64_t correlation;  // Kineto's number for the operator that queued it
  Stamp start;
  Stamp end;
};

// Never destroyed, as autograd's threads may outlive static destructors.
struct Trace {
  std::mutex mutex;  // guards the rest
  std::map<int32_t, Stamp> origins;
  std::vector<Work> works;
};

Trace& current_trace() {
  static auto& trace = *new Trace;
  return trace;
}

thread_local std::vector<uint64_t> correlations;

bool trace_work(const Stream& stream, const char* name, const std::function<bool()>& queue) {
  if (in_forked_child() || stream.driver() != runtime().driver()) {
    return queue();
  }
  Trace& trace = current_trace();
  std::unique_lock lock(trace.mutex);
  if (!trace.origins.contains(stream.device())) {
    const Stream idle(stream.driver(), stream.device());
    Stamp& origin = trace.origins.emplace(stream.device(), idle).first->second;
    idle.synchronize();
    origin.host_time = trace_time();
  }
  lock.unlock();
  Stamp start(stream);
  const bool handled = queue();
  if (handled) {
    Work work{name,
              &stream,
              stream.device(),
              correlations.empty() ? 0 : correlations.back(),
              std::move(start),
              Stamp(stream)};
    lock.lock();
    trace.works.push_back(std::move(work));
  }
  return handled;
}

class Session final : public libkineto::IActivityProfilerSession {
 public:
  ~Session() override { stream_tracer = nullptr; }

  void start() override {
    const std::scoped_lock lock(current_trace().mutex);
    current_trace().works.clear();
    current_trace().origins.clear();
    stream_tracer = trace_work;
  }

  void stop() override { stream_tracer = nullptr; }

  void pushCorrelationId(uint64_t id) override { correlations.push_back(id); }

  void popCorrelationId() override {
    if (!correlations.empty()) {
      correlations.pop_back();
    }
  }

  void processTrace(libkineto::ActivityLogger& /*logger*/) override {}

  void processTrace(libkineto::ActivityLogger& logger, libkineto::getLinkedActivityCallback linked,
                    int64_t /*start*/, int64_t /*end*/) override {
    Trace& trace = current_trace();
    const std::scoped_lock lock(trace.mutex);
    std::map<const Stream*, int64_t> lanes;
    try {
      for (const Work& work : std::exchange(trace.works, {})) {
        const Stamp& origin = trace.origins.at(work.device);
        const auto times = std::pair(work.start.time(origin), work.end.time(origin));
        buffer_->emplace_activity(buffer_->span, libkineto::ActivityType::CONCURRENT_KERNEL,
                                  "kernel of " + work.name);
        libkineto::GenericTraceActivity& activity = *buffer_->activities.back();
        std::tie(activity.startTime, activity.endTime) = times;
        activity.device = work.device;
        activity.resource = lanes.emplace(work.stream, lanes.size()).first->second;
        activity.id = static_cast<int32_t>(work.correlation);
        activity.linked = linked(activity.id);
        activity.log(logger);
      }
    } catch (const std::exception& error) {  // Kineto expects none
      errors_.emplace_back(error.what());
    }
  }

  std::vector<std::string> errors() override { return errors_; }
  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override { return nullptr; }
  std::vector<libkineto::ResourceInfo> getResourceInfos() override { return {}; }
  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override {
    return std::move(buffer_);
  }

 private:
  std::unique_ptr<libkineto::CpuTraceBuffer> buffer_ =
      std::make_unique<libkineto::CpuTraceBuffer>();
  std::vector<std::string> errors_;
};

class KernelProfiler final : public libkineto::IActivityProfiler {
 public:
  using Types = std::set<libkineto::ActivityType>;

  [[nodiscard]] const std::string& name() const override { return name_; }
  [[nodiscard]] const Types& availableActivities() const override { return types_; }

  std::unique_ptr<libkineto::IActivityProfilerSession> configure(
      const Types& wanted, const libkineto::Config& /*config*/) override {
    const bool traces = wanted.contains(*types_.begin()) && !in_forked_child();
    return traces ? std::make_unique<Session>() : nullptr;
  }

  std::unique_ptr<libkineto::IActivityProfilerSession> configure(
      int64_t /*start*/, int64_t /*duration*/, const Types& wanted,
      const libkineto::Config& config) override {
    return configure(wanted, config);
  }

 private:
  std::string name_ = "Pinion";
  Types types_{libkineto::ActivityType::CONCURRENT_KERNEL};
};

}  // namespace

void install_kernel_trace() {
  libkineto::api().registerProfilerFactory([] { return std::make_unique<KernelProfiler>(); });
}

}  // namespace pinion
