#include "backend/races/report.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

namespace pinion::races {
namespace {

constexpr size_t kMostRaces = 10;

using Kind = Race::Kind;

// A library's race is the same one, by whichever way the program has reached it.
auto identity(const Race& race) {
  const auto innermost = [](const Place& place) {
    return std::string_view(place.stack).substr(place.stack.rfind('\n') + 1);
  };
  const Place& first = *race.earlier.site;
  const Place& second = *(race.kind == Kind::kFreed ? race.freed_at : race.later.site);
  return std::tuple(race.kind, std::string_view(first.line), innermost(first),
                    std::string_view(second.line), innermost(second));
}

std::string headline(const Race& race) {
  if (race.kind == Kind::kChanged) {
    return "Pinned memory changed while an upload from it may be running";
  }
  if (race.kind == Kind::kFreed) {
    return "A tensor is freed while another stream may be using it, and its memory may be reused";
  }
  if (race.kind == Kind::kRecycled) {
    return "A new tensor may have recycled memory, whose last use may still be running";
  }
  if (race.later.stream == kHostStream) {
    return std::string("The host uses pinned memory while ") +
           (race.earlier.writes ? "a download to" : "an upload from") + " it may be running";
  }
  return std::string("Two streams use the same ") +
         (race.kind == Kind::kPinned ? "pinned" : "device") + " memory in no fixed order";
}

std::string fix(const Race& race, const StreamInfo& first, const StreamInfo& second,
                const std::string& owner) {
  if (race.later.stream == kHostStream) {
    return "between the two, call synchronize() on " + first.name +
           ", or on an event recorded there after the copy";
  }
  const std::string waiter =
      second.runs_collectives ? "the stream that starts the second" : second.name;
  if (race.kind == Kind::kRecycled) {
    return "allocate the new tensor on " + waiter + ", or have that stream wait_stream() for " +
           owner + " after the allocation";
  }
  if (first.runs_collectives) {
    return race.kind == Kind::kFreed
               ? "before the free, call wait() on the collective's work, on " + owner
               : "between the two, call wait() on the collective's work, on " + waiter;
  }
  if (race.kind == Kind::kFreed) {
    return "call record_stream() on the freed tensor with " + first.name +
           ", or before the next allocation, wait_stream() on " + owner;
  }
  return "between the two, call wait_stream() or wait_event() on " + waiter + ", to wait for " +
         first.name;
}

}  // namespace

void Findings::add(Race race) {
  const auto repeats = [&](const Race& known) { return identity(known) == identity(race); };
  if (!muted && races_.size() < kMostRaces && std::ranges::none_of(races_, repeats)) {
    races_.push_back(std::move(race));
  }
}

std::vector<Race> Findings::take(size_t kept) {
  const auto first = races_.begin() + static_cast<ptrdiff_t>(std::min(kept, races_.size()));
  std::vector<Race> taken(first, races_.end());
  races_.erase(first, races_.end());
  return taken;
}

std::string describe(const Race& race, const std::function<StreamInfo(StreamId)>& info_of) {
  const auto info = [&](StreamId stream) {
    return stream == kHostStream ? StreamInfo{.name = "the host"} : info_of(stream);
  };
  std::string text = headline(race) + ":";
  const auto step = [&](const Site& site, const std::string& what) {
    text += "\n  " + site->line + ": " + what + site->stack;
  };
  const auto use = [&](const Access& access, const char* object) {
    step(access.site, std::string(access.action) + (access.writes ? " writes " : " reads ") +
                          object + " on " + info(access.stream).name);
  };
  use(race.earlier, "it");
  if (race.kind == Kind::kTouched) {
    step(race.later.site, "the host uses it without an operator, as through NumPy or by saving it");
  } else if (race.kind == Kind::kChanged) {
    step(race.later.site, "by now the host has written it without an operator, as through NumPy");
  } else if (race.owner == kHostStream) {
    use(race.later, "it");
  } else {
    if (race.kind == Kind::kFreed) {
      step(race.freed_at, "it is freed, for " + info(race.owner).name + " to reuse");
    }
    race.later.action.empty() ? step(race.later.site, "the check ends, and nothing has waited")
                              : use(race.later, "a new tensor");
  }
  std::set<StreamId> told;
  for (const StreamId stream : {race.earlier.stream, race.later.stream, race.owner}) {
    if (const StreamInfo each = info(stream); told.insert(stream).second && !each.origin.empty()) {
      text += "\n  " + each.name + " was created at " + each.origin;
    }
  }
  return text + "\n  Fix: " +
         fix(race, info(race.earlier.stream), info(race.later.stream), info(race.owner).name);
}

}  // namespace pinion::races
