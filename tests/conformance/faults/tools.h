// What faults are made with.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <vector>

#include "tests/conformance/faults/faults.h"

namespace pinion::faults {

inline const PinionDriver& base() {
  return sound().driver;
}

inline void add(Faults& faults, const std::string& name, const Verdict& verdict,
                void (*plant)(Tables&)) {
  faults.push_back({name, verdict, plant});
}

// The sizes of the live allocations of device memory.
std::map<const std::byte*, size_t> live_allocations();

// The address with its offset in its allocation cut to 32 bits.
void* with_short_offset(const void* address);

template <class T>
T* shifted(T* address, ptrdiff_t bytes) {
  return reinterpret_cast<T*>(const_cast<char*>(reinterpret_cast<const char*>(address)) + bytes);
}

template <class T>
T* rounded_down(T* address, size_t alignment) {
  return shifted(address,
                 -static_cast<ptrdiff_t>(reinterpret_cast<uintptr_t>(address) % alignment));
}

// Work that a fault puts off, until a function that it chooses calls catch_up().
void put_off(std::function<void()> work);
void catch_up();
void catch_up_in_copy(Tables& tables);
void catch_up_in_synchronize(Tables& tables);

// Reaches device memory from the host, in the order of a call's stream.
struct Place {
  int32_t device;
  PinionStream* stream;

  void download(void* to, const void* from, size_t bytes) const;
  void upload(const void* to, const void* from, size_t bytes) const;
  // New device memory, which is never freed.
  [[nodiscard]] void* spare(size_t bytes) const;

  template <class T>
  [[nodiscard]] std::vector<T> read(const T* address, size_t count) const {
    std::vector<T> values(count);
    download(values.data(), address, count * sizeof(T));
    return values;
  }

  template <class T, class Change>
  void change(const T* address, size_t count, Change changed) const {
    std::vector<T> values = read(address, count);
    for (T& value : values) {
      value = changed(value);
    }
    upload(address, values.data(), count * sizeof(T));
  }

  // Points an input at a changed copy of itself, unless it is null.
  template <class T, class Change>
  void misread(const T*& address, size_t count, Change changed) const {
    if (address != nullptr) {
      auto* copy = static_cast<T*>(spare(count * sizeof(T)));
      upload(copy, read(address, count).data(), count * sizeof(T));
      change(address = copy, count, changed);
    }
  }
};

// Converts one element. A fault changes the value on its way, or writes the bits itself.
struct Cast {
  PinionType to;
  PinionType from;
  uint64_t from_bits;
  long double value;
  uint64_t to_bits = 0;

  // Sets `to_bits` from `value`, by the compiler's own casts.
  void finish();
};

using Caster = void (*)(Cast&);

// copy_strided between two types, on the host.
PinionStatus copy_by_casts(const Place& place, const PinionStridedCopy& copy, Caster caster);

// A copy of `count` adjacent elements in new device memory, in another type.
void* cast_copy(const Place& place, const void* from, PinionType from_type, PinionType to_type,
                size_t count);
void cast_into(const Place& place, void* to, PinionType to_type, const void* from,
               PinionType from_type, size_t count, Caster caster);

void cast_soundly(Cast& cast);
void cast_toward_zero(Cast& cast);

}  // namespace pinion::faults
