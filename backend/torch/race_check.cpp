#include "backend/torch/race_check.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>

#include "backend/races/history.h"
#include "backend/races/system_calls.h"
#include "backend/torch/compat.h"
#include "backend/torch/guard.h"
#include "backend/torch/process_state.h"

namespace pinion::race_check {

std::atomic<bool> running = false;

namespace {

using races::Allocation;
using races::History;
using races::Site;
using races::StreamInfo;
namespace page_watch = races::page_watch;

// Never destroyed, as other threads may outlive static destructors.
struct State {
  std::mutex mutex;  // guards all below
  std::unique_ptr<History> history;
  int checks = 0;
  int ignorers = 0;
  std::string log;
  std::map<std::pair<int32_t, int64_t>, std::string> origins;    // by device and stream
  std::map<std::pair<int32_t, std::string>, StreamInfo> groups;  // by device and name
  std::set<std::string> names;
};

State& state = *new State;
Locator the_locator{.stack = [] { return std::make_shared<const races::Place>("C++ code"); },
                    .caller = [] { return std::string(); }};

// Needs the lock.
StreamInfo info_of(StreamId id) {
  for (const auto& [key, info] : state.groups) {
    if (&info == id) {
      return info;
    }
  }
  const auto& stream = *static_cast<const Stream*>(id);
  const int64_t number = runtime().device(stream.device()).id_of(stream);
  const c10::Device device(kDeviceType, static_cast<c10::DeviceIndex>(stream.device()));
  const std::string name = number == Device::kDefaultStream ? "the default stream"
                           : number <= Device::kSideStreams ? c10::str("stream ", number)
                                                            : c10::str("internal stream ", number);
  return {.name = name + " of " + device.str(), .origin = state.origins[{stream.device(), number}]};
}

// Does nothing if another thread has stopped the check.
template <class Action>
void with_history(const Action& action) {
  const std::scoped_lock lock(state.mutex);
  if (state.history == nullptr) {
    return;
  }
  const races::Findings& findings = state.history->findings();
  size_t logged = findings.size();
  action(*state.history);
  for (; logged < findings.size() && state.checks == 1 && !state.log.empty(); ++logged) {
    std::ofstream(state.log, std::ios::app)
        << c10::str("In process ", getpid(), ": ", describe(findings.at(logged), info_of), "\n\n");
  }
}

// Gives the action the caller's site, if the test finds that it is needed, and else null.
template <class Test, class Action>
void with_site_if(const Test& test, const Action& action) {
  bool is_needed = false;
  with_history([&](History& history) {
    if (is_needed = test(history); !is_needed) {
      action(history, nullptr);
    }
  });
  if (is_needed) {
    with_history([&, site = locate()](History& history) { action(history, site); });
  }
}

bool has_copies(History& history) {
  return history.copies().size() > 0;
}

// Reports what the host has written to any upload's source so far.
void verify_uploads() {
  with_site_if(has_copies, [](History& history, const Site& site) {
    history.copies().verify([](const auto& /*copy*/) { return true; }, site);
  });
}

// Memory outside the pool belongs to CUDA's allocator, which orders its reuse by itself.
Allocation device_allocation(const c10::DataPtr& data) {
  auto block = runtime().device(data.device().index()).pool().block_at(data.get());
  return block ? Allocation{.address = block->address,
                            .cache = {block->segment.stream, block->segment.small},
                            .recorded = std::move(block->users)}
               : Allocation{.address = data.get()};
}

std::optional<Allocation> pinned_allocation(const c10::Storage& storage) {
  if (!storage.device().is_cpu() || !pinned_space().contains(storage.data())) {
    return std::nullopt;
  }
  const auto block = pinned_space().pool().block_at(storage.data());
  const auto start = reinterpret_cast<intptr_t>(block ? block->segment.address : storage.data());
  const auto size = static_cast<intptr_t>(block ? block->segment.size : storage.nbytes());
  return Allocation{.address = block ? block->address : nullptr,
                    .pinned = races::PinnedMemory{start, start + size, block.has_value()}};
}

template <class Wait>
void awaited(StreamId waiter, const Wait& wait) {
  with_site_if([&](History& history) { return waiter == kHostStream && has_copies(history); },
               [&](History& history, const Site& site) {
                 wait(history.ordering());
                 if (site != nullptr) {
                   history.end_finished_copies(site);
                 }
               });
}

void on_touch(const void* address, size_t bytes, bool writes) {
  const races::Region region(address, bytes);
  with_site_if(
      [&](History& history) {
        return !history.findings().muted &&
               history.copies().any(races::HostCopies::conflicts_with(region, writes));
      },
      [&](History& history, const Site& site) {
        if (site != nullptr) {
          history.copies().touch(region, writes, site);
        }
      });
}

void add_ignorers(int count) {
  if (in_forked_child()) {
    return;
  }
  verify_uploads();
  const std::scoped_lock lock(state.mutex);
  state.ignorers += count;
  if (state.history != nullptr) {
    state.history->findings().muted = state.ignorers > 0;
    page_watch::rearm();
  }
}

}  // namespace

void set_locator(Locator locator) {
  the_locator = locator;
}

Site locate() {
  return the_locator.stack();
}

bool active_in_this_process() noexcept {
  return !in_forked_child();
}

Progress start() {
  if (!running) {  // a copy that is running must not meet a protected page
    std::ranges::for_each(runtime().devices(), &Device::synchronize);
  }
  runtime();
  const std::scoped_lock lock(state.mutex);
  if (state.checks++ == 0) {
    state.history = std::make_unique<History>();
    state.history->findings().muted = state.ignorers > 0;
    page_watch::start(on_touch);
    running = true;
  }
  return {.races = state.history->findings().size(), .mark = state.history->mark()};
}

std::vector<std::string> take(Progress& since, bool is_end) {
  std::vector<std::string> messages;
  if (in_forked_child()) {
    return messages;
  }
  std::vector<StreamId> owners;
  for (c10::DeviceIndex index = 0; is_end && index < runtime().device_count(); ++index) {
    if (!runtime().device(index).streams().empty()) {
      owners.push_back(&current_stream({kDeviceType, index}));
    }
  }
  verify_uploads();
  with_history([&, site = locate()](History& history) {
    for (const StreamId owner : owners) {
      history.check_freed(owner, since.mark, site);
    }
    since.mark = is_end ? history.mark() : since.mark;
    for (const races::Race& race : history.findings().take(state.checks == 1 ? 0 : since.races)) {
      messages.push_back(describe(race, info_of));
    }
  });
  return messages;
}

void stop() {
  if (in_forked_child()) {
    return;
  }
  const std::scoped_lock lock(state.mutex);
  if (--state.checks == 0) {
    running = false;
    state.history = nullptr;
    page_watch::stop();
  }
}

void log_to(const std::string& path) {
  const std::scoped_lock lock(state.mutex);
  state.log = path;
}

void begin_ignoring() {
  add_ignorers(1);
}

void end_ignoring() {
  add_ignorers(-1);
}

uint64_t mark() {
  uint64_t mark = 0;
  with_history([&](History& history) { mark = history.mark(); });
  return mark;
}

void forget_since(uint64_t mark) {
  with_history([&](History& history) { history.forget_since(mark); });
}

void stream_created(c10::Device device, int64_t id) {
  std::string line = the_locator.caller();
  const std::scoped_lock lock(state.mutex);
  state.origins[{device.index(), id}] = std::move(line);
}

races::Region region_of(const at::TensorBase& tensor) {
  if (tensor.is_nested()) {
    return {tensor.storage().data(), tensor.storage().nbytes()};
  }
  if (tensor.is_contiguous()) {
    return {tensor.const_data_ptr(), tensor.nbytes()};
  }
  return {tensor.const_data_ptr(),
          tensor.itemsize(),
          {tensor.sizes().data(), tensor.sizes().size()},
          {tensor.strides().data(), tensor.strides().size()}};
}

std::string_view kept_for_ever(const std::string& name) {
  const std::scoped_lock lock(state.mutex);
  return *state.names.insert(name).first;
}

Call::Call(std::string_view name) : name_(name) {
  page_watch::rearm();
}

bool Call::is_programs() {
  if (site_ == nullptr) {
    site_ = locate();
  }
  return !site_->is_tools;
}

void Call::access(const at::TensorBase& tensor, StreamId stream, bool writes,
                  std::optional<races::Footprint> part) {
  if (tensor.numel() == 0 || tensor.storage().data() == nullptr) {
    return;
  }
  const c10::DataPtr& data = tensor.storage().data_ptr();
  if (is_pinion(tensor)) {
    access(data, stream, writes, part ? std::move(*part) : region_of(tensor));
  } else if (const auto pinned = pinned_allocation(tensor.storage())) {
    if (stream != kHostStream) {
      races::redirect_system_calls();
    }
    const races::Region all = region_of(tensor);
    loans_.emplace_back(page_watch::Hold::Kind::kLoan, all.start(), all.end());
    if (is_programs()) {
      with_history([&](History& history) {
        history.access(*pinned, part ? std::move(*part) : all, {stream, writes, name_, site_});
      });
    }
  }
}

void Call::access(const c10::DataPtr& data, StreamId stream, bool writes, races::Footprint part) {
  if (is_programs()) {
    with_history([&](History& history) {
      // Asking the pool takes as long as all the rest.
      history.access(
          history.knows(data.get()) ? Allocation{.address = data.get()} : device_allocation(data),
          std::move(part), {stream, writes, name_, site_});
    });
  }
}

StreamId collective_stream(const std::string& group, c10::Device device, std::optional<int> peer) {
  const std::string name = c10::str("the stream of process group '", group, "'",
                                    peer ? c10::str(" and rank ", *peer) : "");
  const std::scoped_lock lock(state.mutex);
  return &state.groups
              .try_emplace({device.index(), name}, StreamInfo{name, "", /*runs_collectives=*/true})
              .first->second;
}

void stream_awaited(StreamId waiter, StreamId stream) {
  awaited(waiter, [&](races::Ordering& ordering) { ordering.wait_for_stream(waiter, stream); });
}

void event_awaited(StreamId waiter, const void* event) {
  awaited(waiter, [&](races::Ordering& ordering) { ordering.wait_for_event(waiter, event); });
}

void device_awaited(c10::Device device) {
  const std::vector<const Stream*> streams = runtime().device(device.index()).streams();
  awaited(kHostStream, [&](races::Ordering& ordering) {
    for (const Stream* stream : streams) {
      ordering.wait_for_stream(kHostStream, stream);
    }
    for (const auto& [key, info] : state.groups) {
      if (key.first == device.index()) {
        ordering.wait_for_stream(kHostStream, &info);
      }
    }
  });
}

void event_recorded(const void* event, StreamId stream) {
  with_history([&](History& history) { history.ordering().record(event, stream); });
}

void event_destroyed(const void* event) noexcept {
  with_history([&](History& history) { history.ordering().forget(event); });
}

bool answer_stream_query(StreamId stream, bool done) {
  with_history([&](History& history) { done &= history.ordering().may_say_done(stream); });
  if (done) {
    stream_awaited(kHostStream, stream);
  }
  return done;
}

bool answer_event_query(const void* event, bool done) {
  with_history([&](History& history) { done &= history.ordering().may_say_reached(event); });
  if (done) {
    event_awaited(kHostStream, event);
  }
  return done;
}

void allocated(const c10::DataPtr& data, size_t bytes) {
  if (bytes == 0) {
    return;
  }
  const Allocation allocation = device_allocation(data);
  with_history([&](History& history) { history.allocate(allocation); });
  if (writer_of_new_memory != nullptr) {
    writer_of_new_memory->access(data, allocation.cache.owner, true,
                                 races::Region(data.get(), bytes));
  }
}

void stream_recorded(const c10::DataPtr& data, StreamId stream) {
  if (data.get() != nullptr && data.device().type() == kDeviceType) {
    with_history([&](History& history) { history.record_stream(device_allocation(data), stream); });
  }
}

void freed(const void* address) noexcept {
  with_site_if([&](History& history) { return history.may_race_when_freed(address); },
               [&](History& history, const Site& site) { history.release(address, site); });
}

void unpinned(const void* address, size_t bytes) noexcept {
  with_history([&, site = locate()](History& history) { history.unpin({address, bytes}, site); });
}

}  // namespace pinion::race_check
