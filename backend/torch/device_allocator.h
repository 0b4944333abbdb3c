// The device pools, as PyTorch's allocator for the device.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Device.h>
#include <c10/core/Storage.h>

#include <cstddef>

#include "backend/runtime/stream.h"

namespace pinion {

// Allocates on the current stream. The pointer is null for 0 bytes, and equals the context.
c10::DataPtr allocate_on(c10::Device device, size_t bytes);

// Whether the DataPtr came from allocate_on(), whatever device it is labelled with.
bool is_device_memory(const c10::DataPtr& data);

// Delays reuse of the memory until the work about to be queued on the stream is done. Returns false
// for memory that Pinion neither allocated nor adopted.
bool record_use(const c10::DataPtr& data, const Stream& stream);

// Frees a result of allocate_on(). Returns false for any other address.
bool try_free_device_memory(void* address) noexcept;

// Keeps the contents that fit. On failure the storage is unchanged.
void resize_storage(const c10::Storage& storage, size_t bytes);

// As Pool::set_limit().
PINION_INTERNAL void set_memory_limit(c10::DeviceIndex device, size_t bytes);

void install_device_allocator();

}  // namespace pinion
