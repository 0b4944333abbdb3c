#include "backend/runtime/numa.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <memory>

namespace pinion {
namespace {

constexpr int32_t kMaxNodes = 1024;
constexpr uint32_t kWordBits = 64;

std::array<uint64_t, kMaxNodes / kWordBits> mask_of(int32_t node) {
  std::array<uint64_t, kMaxNodes / kWordBits> mask{};
  mask[node / kWordBits] = uint64_t{1} << (node % kWordBits);
  return mask;
}

}  // namespace

// Raw system calls, so that users need no libnuma. The kernel reads only maxnode - 1 mask bits.
NodePreference::NodePreference(std::optional<int32_t> node) {
  int mode = MPOL_DEFAULT;
  if (node && *node >= 0 && *node < kMaxNodes &&
      syscall(SYS_get_mempolicy, &mode, nullptr, 0UL, nullptr, 0UL) == 0 && mode == MPOL_DEFAULT &&
      syscall(SYS_set_mempolicy, MPOL_PREFERRED, mask_of(*node).data(), kMaxNodes + 1UL) == 0) {
    node_ = node;
  }
}

NodePreference::~NodePreference() {
  if (node_) {
    syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0UL);
  }
}

void NodePreference::apply_to(void* address, size_t bytes) const {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  if (node_ && std::align(page, page, address, bytes) != nullptr) {
    syscall(SYS_mbind, address, bytes / page * page, MPOL_PREFERRED, mask_of(*node_).data(),
            kMaxNodes + 1UL, 0U);
  }
}

}  // namespace pinion
