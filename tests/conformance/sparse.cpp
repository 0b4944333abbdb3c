#include "tests/conformance/sparse.h"

#include <algorithm>
#include <set>

namespace pinion::conformance {

std::vector<uint64_t> landmarks(uint64_t count) {
  constexpr uint64_t kBlocks = 65535;
  std::set<uint64_t> indices;
  for (const uint64_t limit : {uint64_t{1}, kBlocks, kBlocks * 256, kBlocks * 1024, k32Bits / 2,
                               k32Bits, count / 3, count / 2, count - 1}) {
    indices.insert({limit - 1, limit, limit + 1});
  }
  return {indices.begin(), indices.lower_bound(count)};
}

void repeat_start(void* start, size_t period, size_t bytes) {
  // A source that stays in the cache is quicker to read.
  for (size_t done = period, piece = period; done < bytes; done += piece) {
    piece = std::min(done <= kMiB ? done : piece, bytes - done);
    driver().check(api().copy(device(), nullptr, PINION_COPY_ON_DEVICE,
                              static_cast<uint8_t*>(start) + done, start, piece),
                   "copy");
  }
}

}  // namespace pinion::conformance
