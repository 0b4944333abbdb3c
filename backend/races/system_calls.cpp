// A library that is loaded late cannot override the C library's symbols. So this replaces their
// addresses in each library's global offset table.
#include "backend/races/system_calls.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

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

struct Redirection {
  void* original;
  void* replacement;
};
using Redirections = std::map<std::string_view, Redirection>;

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

struct Library {
  std::string path;  // empty for the program
  uintptr_t base;
  std::span<const ElfW(Phdr)> segments;
};

// The loader has added the base to most addresses of the dynamic section, but not everywhere.
template <class T>
T* at(const Library& library, uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<T*>(address < library.base ? library.base + address : address);
}

void replace(const Library& library, void** slot, void* function) {
  const auto page_bytes = static_cast<uintptr_t>(page_watch::page_size());
  const uintptr_t page = reinterpret_cast<uintptr_t>(slot) / page_bytes;
  const bool is_sealed = std::ranges::any_of(library.segments, [&](const auto& segment) {
    const uintptr_t start = library.base + segment.p_vaddr;
    return segment.p_type == PT_GNU_RELRO && start / page_bytes <= page &&
           page < (start + segment.p_memsz) / page_bytes;
  });
  void* first = reinterpret_cast<void*>(page * page_bytes);  // NOLINT(performance-no-int-to-ptr)
  if (!is_sealed || mprotect(first, page_bytes, PROT_READ + PROT_WRITE) == 0) {
    std::atomic_ref(*slot).store(function);
  }
  if (is_sealed) {
    mprotect(first, page_bytes, PROT_READ);
  }
}

void redirect_in(const Library& library, const Redirections& redirections) {
  std::map<int64_t, uintptr_t> tags;
  for (const auto& segment : library.segments) {
    for (auto* entry = at<const ElfW(Dyn)>(library, segment.p_vaddr);
         segment.p_type == PT_DYNAMIC && entry->d_tag != DT_NULL; ++entry) {
      tags[entry->d_tag] = entry->d_un.d_val;
    }
  }
  const auto* symbols = at<const ElfW(Sym)>(library, tags[DT_SYMTAB]);
  const auto* names = at<const char>(library, tags[DT_STRTAB]);
  const auto scan = [&](int table, int size, size_t first, bool is_lazy) {
    const auto* entries = at<const ElfW(Rela)>(library, tags[table]);
    for (size_t i = first; i < tags[size] / sizeof(*entries); ++i) {
      const auto& symbol = symbols[ELF64_R_SYM(entries[i].r_info)];
      // With a value, the library defines it, or its slot is how the others reach the original.
      const auto found =
          symbol.st_value == 0 ? redirections.find(names + symbol.st_name) : redirections.end();
      auto** slot = at<void*>(library, entries[i].r_offset);
      if (found != redirections.end() && (is_lazy || *slot == found->second.original)) {
        replace(library, slot, found->second.replacement);
      }
    }
  };
  scan(DT_JMPREL, DT_PLTRELSZ, 0, true);
  scan(DT_RELA, DT_RELASZ, tags[DT_RELACOUNT], false);  // the first ones name no symbol
}

}  // namespace

void redirect_system_calls() {
  // Never destroyed, as other threads may outlive static destructors.
  static struct Known {
    std::mutex mutex;  // guards the others
    uint64_t loads = 0;
    std::set<uintptr_t> bases;
    Redirections redirections = all_redirections();
  }& known = *new Known;

  const std::scoped_lock lock(known.mutex);
  std::vector<Library> added;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t /*size*/, void* context) {
        auto& libraries = *static_cast<std::vector<Library>*>(context);
        if (libraries.empty() && std::exchange(known.loads, info->dlpi_adds) == info->dlpi_adds) {
          return 1;
        }
        libraries.push_back(
            {info->dlpi_name, info->dlpi_addr, {info->dlpi_phdr, info->dlpi_phnum}});
        return 0;
      },
      &added);
  for (const Library& library : added) {
    // This waits until the library has been relocated, and keeps it loaded.
    if (!known.bases.contains(library.base) &&
        dlopen(library.path.empty() ? nullptr : library.path.c_str(), RTLD_LAZY + RTLD_NOLOAD) !=
            nullptr) {
      known.bases.insert(library.base);
      redirect_in(library, known.redirections);
    }
  }
}

}  // namespace pinion::races
