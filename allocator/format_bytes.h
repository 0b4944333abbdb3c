#pragma once

#include <array>
#include <cstddef>
#include <iomanip>
#include <sstream>
#include <string>

namespace pinion {

// "512 bytes", "1.50 MiB".
inline std::string format_bytes(size_t bytes) {
  if (bytes < 1024) {
    return std::to_string(bytes) + " bytes";
  }
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; amount >= 1024; ++unit) {
    amount /= 1024;
  }
  std::ostringstream text;
  text << std::fixed << std::setprecision(2) << amount << ' ' << kUnits.at(unit);
  return text.str();
}

}  // namespace pinion
