#include "backend/drivers/sim/machine.h"

#include <algorithm>
#include <cstring>
#include <future>
#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>

namespace pinion::drivers {
namespace {

struct Control {
  std::mutex mutex;  // guards all below
  uint64_t calls = 0;
  uint64_t injected_failures = 0;
  uint64_t first_failing = 0;  // by the count in `calls`; 0 for none
  bool persistent = false;
  PinionStatus status = PINION_ERROR;
  std::map<PinionStream*, std::promise<void>> holds;
};

Control& control() {
  static auto* const instance = new Control;
  return *instance;
}

void hold(PinionStream* stream) {
  const std::scoped_lock lock(control().mutex);
  if (const auto [entry, added] = control().holds.try_emplace(stream); added) {
    stream->push([released = entry->second.get_future().share()] { released.wait(); });
  }
}

void release(PinionStream* stream) {
  const std::scoped_lock lock(control().mutex);
  if (auto entry = control().holds.extract(stream)) {
    entry.mapped().set_value();
  }
}

void fail_call(uint64_t n, int32_t persistent, PinionStatus status) {
  Control& state = control();
  const std::scoped_lock lock(state.mutex);
  state.first_failing = n == 0 ? 0 : state.calls + n;
  state.persistent = persistent != 0;
  state.status = status;
}

void get_counts(PinionSimCounts* counts) {
  const std::scoped_lock lock(control().mutex);
  const PinionSimCounts all{.struct_size = counts->struct_size,
                            .calls = control().calls,
                            .injected_failures = control().injected_failures,
                            .bytes_to_device = machine().bytes_to_device,
                            .bytes_to_host = machine().bytes_to_host,
                            .device_bytes = machine().memory.device_bytes(),
                            .pinned_bytes = machine().memory.pinned_bytes(),
                            .events = static_cast<uint64_t>(Call::live_events),
                            .launches = machine().launches,
                            .waits = machine().waits};
  std::memcpy(counts, &all, std::min(counts->struct_size, sizeof(all)));
}

}  // namespace

Machine& machine() {
  static auto* const instance = new Machine;
  return *instance;
}

void enter(int32_t device) {
  if (device < 0 || device >= machine().devices) {
    throw std::invalid_argument("no such device");
  }
  Control& state = control();
  const std::scoped_lock lock(state.mutex);
  const uint64_t call = ++state.calls;
  if (state.first_failing != 0 &&
      (call == state.first_failing || (state.persistent && call > state.first_failing))) {
    ++state.injected_failures;
    throw Failure(state.status, "injected failure");
  }
}

void submit(PinionStream* stream, std::function<void()> work) {
  ++machine().launches;
  if (stream != nullptr) {
    stream->push(std::move(work));
  } else {
    ++machine().waits;
    work();
  }
}

const PinionSimExtension& control_extension() {
  static constexpr PinionSimExtension kExtension{.struct_size = sizeof(PinionSimExtension),
                                                 .hold = hold,
                                                 .release = release,
                                                 .fail_call = fail_call,
                                                 .get_counts = get_counts};
  return kExtension;
}

}  // namespace pinion::drivers
