#include "backend/torch/race_check.h"

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>

#include "backend/races/history.h"
#include "backend/races/message.h"
#include "backend/torch/compat.h"
#include "backend/torch/process_state.h"

namespace pinion::race_check {

std::atomic<bool> running = false;

namespace {

using races::Access;
using races::Allocation;
using races::History;

std::mutex mutex;            // guards the next two
History* history = nullptr;  // not a smart pointer: other threads may outlive static destructors
int depth = 0;
std::atomic<Locate> locator = nullptr;

// Does nothing if another thread has stopped the check.
template <class Action>
void with_history(const Action& action) {
  const std::scoped_lock lock(mutex);
  if (history != nullptr) {
    action(*history);
  }
}

Access here() {
  return {.stream = kHostStream, .writes = false, .action = "", .site = locator.load()()};
}

std::string name_of(StreamId id) {
  const auto& stream = *static_cast<const Stream*>(id);
  const int64_t number = runtime().device(stream.device()).id_of(stream);
  return (number == Device::kDefaultStream ? "the default stream" : c10::str("stream ", number)) +
         " of " + c10::Device(kDeviceType, static_cast<c10::DeviceIndex>(stream.device())).str();
}

std::optional<Allocation> allocation_of(const c10::DataPtr& data) {
  if (data.device().type() == kDeviceType) {
    // Memory outside the pool belongs to CUDA's allocator, which orders its reuse by itself.
    const auto block = runtime().device(data.device().index()).pool().block_at(data.get());
    return block ? Allocation{.address = block->address,
                              .owner = block->segment.stream,
                              .recorded = block->users}
                 : Allocation{.address = data.get()};
  }
  if (!data.device().is_cpu() || !pinned_space().contains(data.get())) {
    return std::nullopt;
  }
  const auto block = pinned_space().pool().block_at(data.get());
  return Allocation{.address = block ? block->address : nullptr, .pinned = true};
}

template <class Wait>
void awaited(const Stream* waiter, const Wait& wait) {
  const Access now = waiter == nullptr ? here() : Access();
  with_history([&](History& history) {
    wait(history.ordering());
    if (waiter == nullptr) {
      history.verify_uploads(now);
    }
  });
}

}  // namespace

bool active_in_this_process() noexcept {
  return !in_forked_child();
}

size_t start(Locate locate) {
  runtime();
  const std::scoped_lock lock(mutex);
  if (depth == 0) {
    history = new History;
    locator = locate;
    running = true;
  }
  ++depth;
  return history->races().size();
}

std::vector<std::string> stop(size_t started) {
  if (in_forked_child()) {
    return {};
  }
  const Access now = here();
  const std::scoped_lock lock(mutex);
  history->verify_uploads(now, /*all=*/true);
  std::vector<races::Race>& found = history->races();
  const auto first = found.begin() + (depth == 1 ? 0 : std::min(started, found.size()));
  std::vector<std::string> messages;
  std::transform(first, found.end(), std::back_inserter(messages),
                 [](const races::Race& race) { return describe(race, name_of); });
  found.erase(first, found.end());
  if (--depth == 0) {
    running = false;
    delete std::exchange(history, nullptr);
  }
  return messages;
}

const std::string& Call::site() {
  if (site_.empty()) {
    site_ = locator.load()();
  }
  return site_;
}

void Call::access(const at::TensorBase& tensor, const Stream* stream, bool writes) {
  if (tensor.numel() == 0 || tensor.storage().data() == nullptr) {
    return;
  }
  if (const auto allocation = allocation_of(tensor.storage().data_ptr())) {
    const races::Region region =
        tensor.is_nested() ? races::Region(tensor.storage().data(), tensor.storage().nbytes())
                           : races::Region(tensor.const_data_ptr(), tensor.itemsize(),
                                           {tensor.sizes().data(), tensor.sizes().size()},
                                           {tensor.strides().data(), tensor.strides().size()});
    const Access access{.stream = stream, .writes = writes, .action = name_, .site = site()};
    with_history([&](History& history) { history.access(*allocation, region, access); });
  }
}

void stream_awaited(const Stream* waiter, const Stream& stream) {
  awaited(waiter, [&](races::Ordering& ordering) { ordering.wait_for_stream(waiter, &stream); });
}

void event_awaited(const Stream* waiter, const Event& event) {
  awaited(waiter, [&](races::Ordering& ordering) { ordering.wait_for_event(waiter, &event); });
}

void event_recorded(const Event& event, const Stream& stream) {
  with_history([&](History& history) { history.ordering().record(&event, &stream); });
}

void event_destroyed(const Event& event) noexcept {
  with_history([&](History& history) { history.ordering().forget(&event); });
}

bool answer_query(const Stream& stream, bool done) {
  with_history([&](History& history) { done &= history.ordering().may_say_done(&stream); });
  if (done) {
    stream_awaited(nullptr, stream);
  }
  return done;
}

bool answer_query(const Event& event, bool done) {
  with_history([&](History& history) { done &= history.ordering().may_say_reached(&event); });
  if (done) {
    event_awaited(nullptr, event);
  }
  return done;
}

void stream_recorded(const c10::DataPtr& data, const Stream& stream) {
  if (const auto allocation = allocation_of(data); allocation && data.get() != nullptr) {
    with_history([&](History& history) { history.record_stream(*allocation, &stream); });
  }
}

void freed(const void* address) noexcept {
  bool matters = false;
  with_history([&](History& history) { matters = !history.release_if_safe(address); });
  if (matters) {
    const Access now = here();
    with_history([&](History& history) { history.release(address, now); });
  }
}

void unpinned(const void* address, size_t bytes) noexcept {
  const Access now = here();
  with_history([&](History& history) { history.release(nullptr, now, {{address, bytes}}); });
}

}  // namespace pinion::race_check
