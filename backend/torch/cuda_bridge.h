// PyTorch's own `cuda` device, reached through its device-neutral interfaces and through a driver
// with the CUDA extension. Nothing here links CUDA, or needs the device registered.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <optional>
#include <string>

#include "backend/runtime/internal_api.h"
#include "backend/runtime/runtime.h"

namespace pinion {

// Whether this PyTorch is built for CUDA, and finds a GPU.
bool torch_has_gpu();

// Whether the registered device's memory is CUDA's, and PyTorch has kernels for it.
PINION_INTERNAL bool runs_on_cuda();

// The driver that serves `cuda` tensors: the registered one if it can, or else the built-in one.
bool has_cuda_driver();
Runtime& cuda_runtime();
// For tests: puts a library in place of the built-in driver, before its first use.
void replace_cuda_driver(const std::string& path);

const Stream& cuda_stream(const c10::Stream& stream);
c10::Stream current_cuda_stream(c10::DeviceIndex index);
// Makes the stream current on its device, and returns the one that was.
c10::Stream exchange_cuda_stream(const c10::Stream& stream);
// Wraps a Pinion stream as a PyTorch `cuda` stream, if the driver's handles are cudaStream_t.
std::optional<c10::Stream> as_cuda_stream(const Stream& stream);

// Whether CUDA counts the address as pinned, whoever pinned it. False without a GPU.
bool is_cuda_pinned(const void* address);

// Relabels memory that a kernel just got from PyTorch's CUDA allocator as memory of `device`. That
// allocator knows only the current CUDA stream, so when the memory is freed, that stream waits for
// the streams of `device` that have used it.
c10::DataPtr adopt_cuda_memory(const c10::Storage& storage, c10::Device device);
// Returns false if the memory is not adopted.
bool record_adopted_use(const c10::DataPtr& data, const Stream& stream);

}  // namespace pinion
