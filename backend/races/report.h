// What the checker knows of an access and of a race, and how it tells them.
#pragma once

#include <pinion/memory_source.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace pinion::races {

// Where in the program something happens.
struct Place {
  std::string line;       // the innermost one that is the program's own
  std::string stack{};    // indented lines, outermost first, each after a newline
  bool is_tools = false;  // a test runner or a compiler is at work, and not the program
};
using Site = std::shared_ptr<const Place>;

struct Access {
  StreamId stream;  // or kHostStream
  bool writes;
  std::string_view action;  // such as an operator's name; it must never be freed
  Site site;
};

struct Race {
  enum class Kind : uint8_t {
    kDevice,
    kPinned,
    kTouched,   // the host has used pinned memory without an operator
    kChanged,   // the same, but only its effect was seen; `later` is where
    kFreed,     // `later`, or what follows the check, may reuse memory before `earlier` ends
    kRecycled,  // the memory's owner has waited for `earlier`, but `later` has not
  };
  Kind kind;
  Access earlier;
  Access later;
  StreamId owner = kHostStream;  // for kFreed and kRecycled, the stream that allocated both
  Site freed_at{};               // for kFreed
};

// The first few races, without repeats.
class Findings {
 public:
  void add(Race race);
  [[nodiscard]] size_t size() const { return races_.size(); }
  [[nodiscard]] const Race& at(size_t index) const { return races_.at(index); }
  // Removes and returns all but the first `kept`.
  std::vector<Race> take(size_t kept = 0);

  bool muted = false;  // add() then does nothing

 private:
  std::vector<Race> races_;
};

struct StreamInfo {
  std::string name;
  std::string origin{};  // the line that created it, if that is known
  bool runs_collectives = false;
};

// Describes both accesses, and the call that would order them.
std::string describe(const Race& race, const std::function<StreamInfo(StreamId)>& info_of);

}  // namespace pinion::races
