#include "backend/torch/memory_history.h"

#include <chrono>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "backend/torch/process_state.h"
#include "backend/torch/race_check.h"

namespace pinion::memory_history {

std::atomic<bool> recording = false;

namespace {

using Segments = std::map<const void*, Entry>;

struct Log {
  std::deque<std::pair<Entry, races::Site>> events;
  std::map<const void*, races::Site> live;
  Segments segments;  // as the events leave them
  uint64_t segment_changes = 0;
};

// Never destroyed, as tensors are freed until the very end.
struct Logs {
  std::atomic<bool> stacks = false;
  std::mutex mutex;  // guards the others
  size_t most_events = 0;
  std::map<c10::DeviceIndex, Log> by_device;
}& logs = *new Logs;

Entry entry_of(const char* kind, c10::DeviceIndex device, const Segment& segment) {
  const bool is_default =
      segment.stream == &runtime().device(device).stream(Device::kDefaultStream);
  return {.kind = kind,
          .address = reinterpret_cast<uintptr_t>(segment.address),
          .size = segment.size,
          .stream = is_default ? 0 : reinterpret_cast<uintptr_t>(segment.stream)};
}

Entry entry_of(const char* kind, c10::DeviceIndex device, const Block& block) {
  Entry entry = entry_of(kind, device, block.segment);
  entry.address = reinterpret_cast<uintptr_t>(block.address);
  entry.size = block.size;
  entry.requested = block.state == Block::State::kLive ? block.requested : 0;
  return entry;
}

void add(Log& log, Entry entry, const char* action, const races::Site& site) {
  entry.kind = action;
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  entry.time_us = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
  log.events.emplace_back(std::move(entry), site);
  while (log.events.size() > logs.most_events) {
    log.events.pop_front();
  }
}

// The pool does not tell of its segments, so their events come from comparing.
Log& updated_log(c10::DeviceIndex device, const races::Site& site) {
  Log& log = logs.by_device[device];
  Pool& pool = runtime().device(device).pool();
  const Gauge counts = pool.stats().segments;
  if (std::exchange(log.segment_changes, counts.added + counts.removed) ==
      counts.added + counts.removed) {
    return log;
  }
  Segments now;
  for (const Block& block : pool.blocks()) {
    now.try_emplace(block.segment.address, entry_of("", device, block.segment));
  }
  const auto add_missing = [&](const Segments& from, const Segments& others, const char* action) {
    for (const auto& [address, segment] : from) {
      if (!others.contains(address) || others.at(address).size != segment.size) {
        add(log, segment, action, site);
      }
    }
  };
  add_missing(log.segments, now, "segment_free");
  add_missing(now, log.segments, "segment_alloc");
  log.segments = std::move(now);
  return log;
}

// It takes the GIL, so call it before locking.
races::Site current_site() {
  return logs.stacks ? race_check::locate() : nullptr;
}

}  // namespace

void configure(bool is_on, bool stacks, size_t most_events, bool clear) {
  const std::scoped_lock lock(logs.mutex);
  logs.stacks = stacks;
  logs.most_events = most_events;
  const bool is_new = !recording.exchange(is_on);
  if (!is_on) {
    logs.by_device.clear();
  }
  for (c10::DeviceIndex device = 0; is_on && device < runtime().device_count(); ++device) {
    if (Log& log = updated_log(device, nullptr); is_new || clear) {
      log.events.clear();
    }
  }
}

std::vector<Entry> events(c10::DeviceIndex device) {
  std::vector<Entry> all;
  if (const std::scoped_lock lock(logs.mutex); recording) {
    for (const auto& [entry, site] : updated_log(device, nullptr).events) {
      all.emplace_back(entry).stack = site ? site->stack : "";
    }
  }
  return all;
}

std::vector<Entry> layout(c10::DeviceIndex device) {
  const std::scoped_lock lock(logs.mutex);
  const auto& live = logs.by_device[device].live;
  std::vector<Entry> all;
  for (const Block& block : runtime().device(device).pool().blocks()) {
    if (block.address == block.segment.address) {
      all.push_back(entry_of(block.segment.small ? "small" : "large", device, block.segment));
    }
    all.push_back(entry_of(block.state == Block::State::kLive      ? "active_allocated"
                           : block.state == Block::State::kPending ? "active_pending_free"
                                                                   : "inactive",
                           device, block));
    if (const auto found = live.find(block.address); found != live.end() && found->second) {
      all.back().stack = found->second->stack;
    }
  }
  return all;
}

void allocated(c10::DeviceIndex device, const void* address, size_t bytes) {
  const races::Site site = current_site();
  const std::scoped_lock lock(logs.mutex);
  Log& log = updated_log(device, site);
  if (const auto block = runtime().device(device).pool().block_at(address)) {
    add(log, entry_of("", device, *block), "alloc", site);
    log.live[address] = site;
  } else {
    add(log, {.kind = "", .requested = bytes}, "oom", site);
  }
}

void freeing(c10::DeviceIndex device, const void* address) {
  if (const auto block = runtime().device(device).pool().block_at(address)) {
    const races::Site site = current_site();
    const std::scoped_lock lock(logs.mutex);
    Log& log = updated_log(device, site);
    add(log, entry_of("", device, *block), "free_requested", site);
    add(log, entry_of("", device, *block), "free_completed", site);
    log.live.erase(address);
  }
}

}  // namespace pinion::memory_history
