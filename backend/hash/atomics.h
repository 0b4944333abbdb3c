// The atomic accesses that tables need, on plain fields, for the CPU and for CUDA.
#pragma once

#include <cstdint>

#include "backend/hash/layout.h"

#ifdef __CUDACC__
#include <cuda/atomic>
#else
#include <atomic>
#endif

namespace pinion::hash {

#ifdef __CUDACC__
namespace order = ::cuda::std;
template <class T>
using AtomicRef = ::cuda::atomic_ref<T, ::cuda::thread_scope_device>;
#else
namespace order = std;
template <class T>
using AtomicRef = std::atomic_ref<T>;
#endif

template <class T>
PINION_HOST_DEVICE T load_relaxed(const T& field) {
  return AtomicRef<T>(const_cast<T&>(field)).load(order::memory_order_relaxed);
}

// For a field whose value is used only if an earlier load_acquire() showed it to be valid. A GPU
// reads aligned words atomically, so there it can be a plain, cached load.
template <class T>
PINION_HOST_DEVICE T read_beside_writer(const T& field) {
#ifdef __CUDA_ARCH__
  return field;
#else
  return load_relaxed(field);
#endif
}

template <class T>
PINION_HOST_DEVICE T load_acquire(const T& field) {
  return AtomicRef<T>(const_cast<T&>(field)).load(order::memory_order_acquire);
}

template <class T>
PINION_HOST_DEVICE void store_relaxed(T& field, T value) {
  AtomicRef<T>(field).store(value, order::memory_order_relaxed);
}

template <class T>
PINION_HOST_DEVICE void store_release(T& field, T value) {
  AtomicRef<T>(field).store(value, order::memory_order_release);
}

}  // namespace pinion::hash
