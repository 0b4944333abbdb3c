#include "backend/races/imports.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "backend/races/page_watch.h"

namespace pinion::races {
namespace {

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

void redirect_new_libraries(const Redirections& redirections) {
  // Never destroyed, as other threads may outlive static destructors.
  static struct Known {
    std::mutex mutex;  // guards the others
    uint64_t loads = 0;
    std::set<uintptr_t> bases;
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
      redirect_in(library, redirections);
    }
  }
}

void redirect_import(const void* inside, const char* name, void* replacement) {
  Dl_info info{};
  dladdr(inside, &info);
  const auto* header = static_cast<const ElfW(Ehdr)*>(info.dli_fbase);
  Library library{.path = {}, .base = reinterpret_cast<uintptr_t>(header), .segments = {}};
  library.segments = {at<const ElfW(Phdr)>(library, header->e_phoff), header->e_phnum};
  redirect_in(library,
              {{name, {.original = dlsym(RTLD_DEFAULT, name), .replacement = replacement}}});
}

}  // namespace pinion::races
