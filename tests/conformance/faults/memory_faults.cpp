// Faults in allocate, deallocate, copy, register_host and unregister_host.
#include <thread>

#include "tests/conformance/faults/planter.h"

namespace pinion::faults {
namespace {

const std::thread::id kFirstThread = std::this_thread::get_id();

struct Allocation {
  int32_t device;
  PinionMemoryKind kind;
  size_t bytes;
  ptrdiff_t shift = 0;
};

// deallocate gets the same change, so that it finds what was allocated.
template <void (*kChange)(Allocation&)>
void misallocate(Tables& t) {
  t.driver.allocate = [](int32_t device, PinionMemoryKind kind, size_t bytes, void** address,
                         uint32_t* flags) {
    Allocation a{device, kind, bytes};
    kChange(a);
    const PinionStatus status = base().allocate(a.device, a.kind, a.bytes, address, flags);
    return *address = shifted(*address, a.shift), status;
  };
  t.driver.deallocate = [](int32_t device, PinionMemoryKind kind, size_t bytes, void* address) {
    Allocation a{device, kind, bytes};
    kChange(a);
    return base().deallocate(a.device, a.kind, a.bytes, shifted(address, -a.shift));
  };
}

template <PinionMemoryKind kKind, ptrdiff_t kShift>
void misalign(Allocation& a) {
  a.bytes += a.shift = a.kind == kKind ? kShift : 0;
}
template <class Narrow>
void cut_size(Allocation& a) {
  a.bytes = std::max<size_t>(static_cast<Narrow>(a.bytes), 1);
}
void round_size_up(Allocation& a) {
  a.bytes = std::max<size_t>((a.bytes + 255) / 256 * 256, 1);
}
void lose_a_byte(Allocation& a) {
  a.bytes -= a.bytes > 1 ? 1 : 0;
}
void use_first_device(Allocation& a) {
  a.device = 0;
}
void use_device_memory(Allocation& a) {
  a.kind = PINION_MEMORY_DEVICE;
}

void add_allocation_faults(Faults& faults) {
  const Verdict aligned{"*Memory.IsAligned*", "every allocation is aligned"};
  const Verdict as_asked{"*Memory.CanBeCopied*",
                         "an allocation has the size, the kind and the device"};
  const Verdict impossible{"*Memory.OfAnImpossibleSize*", "a size that cannot be met"};
  add(faults, "allocate aligns device memory to 128", aligned,
      misallocate<misalign<PINION_MEMORY_DEVICE, 128>>);
  add(faults, "allocate aligns pinned memory to 16", aligned,
      misallocate<misalign<PINION_MEMORY_PINNED, 16>>);
  add(faults, "allocate cuts the size to 16 bits",
      {"*Memory.DoesNotOverlap*", "live allocations do not overlap"},
      misallocate<cut_size<uint16_t>>);
  add(faults, "allocate cuts the size to 32 bits",
      {"Large.AllocationsDoNot*", "allocations of more than 4 GiB"},
      misallocate<cut_size<uint32_t>>);
  add(faults, "allocate wraps round as it rounds the size", impossible, misallocate<round_size_up>);
  add(faults, "allocate is a byte short", as_asked, misallocate<lose_a_byte>);
  add(faults, "allocate ignores the device", as_asked, misallocate<use_first_device>);
  add(faults, "allocate ignores the kind", as_asked, misallocate<use_device_memory>);
  add(faults, "allocate fails with the wrong status", impossible, [](Tables& t) {
    t.driver.allocate = [](auto... arguments) -> PinionStatus {
      return base().allocate(arguments...) == PINION_OK ? PINION_OK : PINION_ERROR;
    };
  });
  add(faults, "allocate calls device memory unlocked",
      {"*Memory.HasOnlyFlags*", "allocate reports only flags"}, [](Tables& t) {
        t.driver.allocate = [](int32_t device, PinionMemoryKind kind, size_t bytes, void** address,
                               uint32_t* flags) {
          return *flags = PINION_ALLOCATION_UNLOCKED,
                 base().allocate(device, kind, bytes, address, flags);
        };
      });
  add(faults, "allocate works on one thread", {"*Memory.MovesBetween*", "any thread may call"},
      [](Tables& t) {
        t.driver.allocate = [](auto... arguments) -> PinionStatus {
          return std::this_thread::get_id() == kFirstThread ? base().allocate(arguments...)
                                                            : PINION_ERROR;
        };
      });
  add(faults, "deallocate works on one thread", {"*Memory.MovesBetween*", "deallocate accepts"},
      [](Tables& t) {
        t.driver.deallocate = [](auto... arguments) -> PinionStatus {
          return std::this_thread::get_id() == kFirstThread ? base().deallocate(arguments...)
                                                            : PINION_ERROR;
        };
      });
  add(faults, "deallocate does nothing", {"Large.FreedMemory*", "deallocate gives memory back"},
      [](Tables& t) { t.driver.deallocate = [](auto...) -> PinionStatus { return PINION_OK; }; });
  add(faults, "deallocate ignores the device", {"*Memory.IsAligned*", "deallocate accepts"},
      [](Tables& t) {
        t.driver.deallocate = [](int32_t, auto... arguments) {
          return base().deallocate(0, arguments...);
        };
      });
  add(faults, "deallocate ignores the kind", {"*Memory.IsAligned*", "deallocate accepts"},
      [](Tables& t) {
        t.driver.deallocate = [](int32_t device, PinionMemoryKind, auto... arguments) {
          return base().deallocate(device, PINION_MEMORY_DEVICE, arguments...);
        };
      });
  add(faults, "deallocate scribbles on the others",
      {"*Memory.KeepsItsContents*", "freeing an allocation leaves"}, [](Tables& t) {
        t.driver.deallocate = [](int32_t device, auto... arguments) {
          for (const auto& [other, size] : live_allocations()) {
            Place{device, nullptr}.upload(other, "!", 1);
          }
          return base().deallocate(device, arguments...);
        };
      });
}

struct CopyRequest {
  PinionCopyKind kind;
  void* to;
  const void* from;
  uint64_t bytes;
};

using Copier = Planter<CopyRequest>;

// Only copies of one kind have the fault.
template <PinionCopyKind kKind>
void add_copy_faults(Faults& faults, const std::string& kind, const std::string& many_test) {
  using Call = Copier::Call;
  const Copier p(
      faults, "copy " + kind, "", "",
      [](int32_t device, PinionStream* stream, const CopyRequest* r) {
        return base().copy(device, stream, r->kind, r->to, r->from, r->bytes);
      },
      [](Tables& t) {
        t.driver.copy = [](int32_t device, PinionStream* stream, PinionCopyKind kind, void* to,
                           const void* from, size_t bytes) {
          const CopyRequest request{kind, to, from, bytes};
          return kind == kKind ? Copier::entry(device, stream, &request)
                               : base().copy(device, stream, kind, to, from, bytes);
        };
      });
  const std::string test = "*Copies.*/" + kind + "*";
  const Verdict every{test, "a copy moves every byte"};
  p.before("moves whole words only", every,
           [](Call& c) { c.bytes -= c.bytes > 4 ? c.bytes % 4 : 0; });
  p.before("rounds up to whole words", {test, "a copy writes nothing outside"},
           [](Call& c) { c.bytes += -c.bytes % 4; });
  p.before("rounds its source down", every, [](Call& c) { c.from = rounded_down(c.from, 4); });
  p.before("rounds its target down", every, [](Call& c) { c.to = rounded_down(c.to, 4); });
  p.before("ignores the device on a stream", {test, "a copy takes any range"},
           [](Call& c) { c.device = c.stream != nullptr ? 0 : c.device; });
  p.before("ignores the stream", {"Streams.RunInOrder", "a stream runs its work in order"},
           [](Call& c) { c.stream = nullptr; });
  p.instead("returns early without a stream",
            {kKind == PINION_COPY_ON_DEVICE ? test : "Streams.ACopyWithout*",
             kKind == PINION_COPY_ON_DEVICE ? every.rule : "a copy without a stream is finished"},
            [](Call& c) -> PinionStatus {
              return c.stream != nullptr ? c.run() : (put_off([c] { c.run(); }), PINION_OK);
            });
  const Verdict far{"Large.CopiesAtFarOffsets", "a copy takes addresses more than 4 GiB"};
  if (kKind != PINION_COPY_TO_HOST) {
    p.before("cuts the target's offset to 32 bits", far,
             [](Call& c) { c.to = with_short_offset(c.to); });
  }
  if (kKind != PINION_COPY_TO_DEVICE) {
    p.before("cuts the source's offset to 32 bits", far,
             [](Call& c) { c.from = with_short_offset(c.from); });
  }
  const Verdict many{"Large.CopiesOfManyBytes" + many_test, "a copy takes any number of bytes"};
  p.cuts("bytes", &CopyRequest::bytes, 16, many);
  p.stops_at("bytes", &CopyRequest::bytes, kBlocks * 256, many);
  if (kKind != PINION_COPY_TO_HOST) {  // whose test would upload 4 GiB first
    p.cuts("bytes", &CopyRequest::bytes, 32, {many.test, many.rule, true});
  }
}

void add_registration_faults(Faults& faults) {
  const auto by = [](const std::string& rule) { return Verdict{"Registration.*", rule}; };
  add(faults, "register_host does nothing", by("registered memory can be copied"), [](Tables& t) {
    t.driver.register_host = [](auto...) -> PinionStatus { return PINION_OK; };
  });
  add(faults, "register_host takes one page", by("registered memory can be copied"), [](Tables& t) {
    t.driver.register_host = [](int32_t device, void* address, size_t, uint32_t* flags) {
      return base().register_host(device, address, 4096, flags);
    };
  });
  add(faults, "register_host takes a byte more", by("register_host takes whole pages"),
      [](Tables& t) {
        t.driver.register_host = [](int32_t device, void* address, size_t bytes, uint32_t* flags) {
          return base().register_host(device, address, bytes + 1, flags);
        };
      });
  add(faults, "register_host clears the memory", by("register_host leaves the memory"),
      [](Tables& t) {
        t.driver.register_host = [](int32_t device, void* address, size_t bytes, uint32_t* flags) {
          return base().register_host(device, std::memset(address, 0, bytes), bytes, flags);
        };
      });
  add(faults, "register_host reports an unknown flag", by("register_host reports only"),
      [](Tables& t) {
        t.driver.register_host = [](int32_t device, void* address, size_t bytes, uint32_t* flags) {
          const PinionStatus status = base().register_host(device, address, bytes, flags);
          return *flags = 2, status;
        };
      });
  add(faults, "unregister_host does nothing", by("register_host takes whole pages"), [](Tables& t) {
    t.driver.unregister_host = [](auto...) -> PinionStatus { return PINION_OK; };
  });
  add(faults, "unregister_host counts pages", by("unregister_host accepts"), [](Tables& t) {
    t.driver.unregister_host = [](int32_t device, void* address, size_t bytes) {
      return base().unregister_host(device, address, bytes / 4096);
    };
  });
  add(faults, "unregister_host clears the memory", by("unregister_host leaves the memory"),
      [](Tables& t) {
        t.driver.unregister_host = [](int32_t device, void* address, size_t bytes) {
          return base().unregister_host(device, std::memset(address, 0, bytes), bytes);
        };
      });
  add(faults, "unregister_host ends the next range too", by("unregister_host leaves other ranges"),
      [](Tables& t) {
        t.driver.unregister_host = [](int32_t device, void* address, size_t bytes) {
          base().unregister_host(device, shifted(address, bytes), bytes);
          return base().unregister_host(device, address, bytes);
        };
      });
}

}  // namespace

void add_memory_faults(Faults& faults) {
  add_allocation_faults(faults);
  add_copy_faults<PINION_COPY_TO_DEVICE>(faults, "to_device", "WithTheHost");
  add_copy_faults<PINION_COPY_TO_HOST>(faults, "to_host", "WithTheHost");
  add_copy_faults<PINION_COPY_ON_DEVICE>(faults, "on_device", "OnTheDevice");
  add_registration_faults(faults);
}

}  // namespace pinion::faults
