#pragma once

#include <pinion/hash_extension.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "backend/drivers/sim/machine.h"
#include "backend/hash/layout.h"

namespace pinion::drivers {

// Replaces the device addresses in a request with host addresses, and keeps that memory alive.
class Resolver {
 public:
  explicit Resolver(int32_t device) : device_(device) {}

  template <class T>
  void bytes(T*& field, size_t size) {
    field = reinterpret_cast<T*>(kept_.emplace_back(resolve(device_, field, size)).get());
  }

  template <class T>
  void array(T*& field, uint64_t count) {
    bytes(field, count * sizeof(T));
  }

  template <class T>
  void table(T*& field, uint64_t bucket_count) {
    bytes(field, (1 + bucket_count) * hash::kLineBytes);
  }

  void text(PinionHashText& field, uint64_t count) {
    array(field.ends, count);
    array(field.bytes, field.byte_count);
  }

 private:
  int32_t device_;
  std::vector<Bytes> kept_;
};

}  // namespace pinion::drivers
