#include "backend/races/system_calls.h"

#include <dlfcn.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <cstdio>
#include <vector>

#include "backend/races/imports.h"
#include "backend/races/page_watch.h"

namespace pinion::races {
namespace {

using page_watch::Hold;
using page_watch::lend_to_system;

// Each overload takes the first arguments of some of the functions.
Hold lend(bool writes, int /*file*/, void* address, size_t bytes, auto... /*others*/) {
  return lend_to_system(address, bytes, writes);
}

Hold lend(bool writes, void* address, size_t item_bytes, size_t items, FILE* /*file*/) {
  return lend_to_system(address, item_bytes * items, writes);
}

std::vector<Hold> lend(bool writes, int /*file*/, iovec* parts, int count, auto... /*others*/) {
  std::vector<Hold> loans;
  for (int i = 0; i < count && page_watch::is_on(); ++i) {
    loans.push_back(lend_to_system(parts[i].iov_base, parts[i].iov_len, writes));
  }
  return loans;
}

std::vector<Hold> lend(bool writes, int file, msghdr* message, int /*flags*/) {
  return lend(writes, file, message->msg_iov, static_cast<int>(message->msg_iovlen));
}

// `Own` makes each use a function of its own.
template <bool kWrites, class... Args, class Own>
void redirect_one(Redirections& all, const char* name, Own /*own*/) {
  static void* const original = dlsym(RTLD_DEFAULT, name);
  ssize_t (*const replacement)(Args...) = [](Args... args) {
    const auto loan = lend(kWrites, args...);
    return reinterpret_cast<ssize_t (*)(Args...)>(original)(args...);
  };
  if (original != nullptr) {
    all[name] = {.original = original, .replacement = reinterpret_cast<void*>(replacement)};
  }
}

// Two functions with the same arguments: one reads the buffers, and the other fills them.
template <class... Args, class Own>
void redirect(Redirections& all, const char* output, const char* input, Own own) {
  redirect_one<false, Args...>(all, output, own);
  redirect_one<true, Args...>(all, input, own);
}

Redirections all_redirections() {
  Redirections all;
  redirect<int, void*, size_t>(all, "write", "read", [] {});
  redirect<int, void*, size_t, off_t>(all, "pwrite", "pread", [] {});
  redirect<int, void*, size_t, off_t>(all, "pwrite64", "pread64", [] {});
  redirect<int, void*, size_t, int>(all, "send", "recv", [] {});
  redirect<int, void*, size_t, int, void*, size_t>(all, "sendto", "recvfrom", [] {});
  redirect<void*, size_t, size_t, FILE*>(all, "fwrite", "fread", [] {});
  redirect<int, iovec*, int>(all, "writev", "readv", [] {});
  redirect<int, iovec*, int, off_t>(all, "pwritev64", "preadv64", [] {});
  redirect<int, iovec*, int, off_t, int>(all, "pwritev64v2", "preadv64v2", [] {});
  redirect<int, msghdr*, int>(all, "sendmsg", "recvmsg", [] {});
  return all;
}

}  // namespace

void redirect_system_calls() {
  // Never destroyed, as other threads may outlive static destructors.
  static const auto* const redirections = new Redirections(all_redirections());
  redirect_new_libraries(*redirections);
}

}  // namespace pinion::races
