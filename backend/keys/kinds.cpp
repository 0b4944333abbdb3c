#include "backend/keys/kinds.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

namespace pinion::hash {

bool is_text_kind(std::string_view kind) {
  return kind == kStrKind || kind == kBytesKind || kind == kUuidKind;
}

Attoseconds time_unit(std::string_view kind) {
  // Each unit, with its length as a multiple of the previous unit.
  constexpr auto kUnits = std::to_array<std::pair<std::string_view, int>>({{"[as]", 1},
                                                                           {"[fs]", 1000},
                                                                           {"[ps]", 1000},
                                                                           {"[ns]", 1000},
                                                                           {"[us]", 1000},
                                                                           {"[ms]", 1000},
                                                                           {"[s]", 1000},
                                                                           {"[m]", 60},
                                                                           {"[h]", 60},
                                                                           {"[D]", 24},
                                                                           {"[W]", 7}});
  const size_t bracket = std::min(kind.find('['), kind.size());
  const std::string_view category = kind.substr(0, bracket);
  Attoseconds length = category == "datetime64" || category == "timedelta64" ? 1 : 0;
  for (const auto& [unit, factor] : kUnits) {
    length *= factor;
    if (unit == kind.substr(bracket)) {
      return length;
    }
  }
  return 0;
}

bool is_kind(std::string_view kind) {
  return kind == kNumberKind || is_text_kind(kind) || is_time_kind(kind);
}

bool is_time_kind(std::string_view kind) {
  return time_unit(kind) != 0;
}

std::string describe_category(const std::string& category) {
  static const std::map<std::string, std::string> kNames{
      {kNumberKind, "numbers"}, {kStrKind, "strings"},        {kBytesKind, "bytes"},
      {kUuidKind, "UUIDs"},     {"datetime64", "timestamps"}, {"timedelta64", "durations"}};
  return kNames.at(category);
}

}  // namespace pinion::hash
