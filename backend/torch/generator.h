// Random generators for the device. Each wraps a CPU generator, which the CPU kernels draw from,
// and has an offset for the driver's kernels. Under as_cuda(), the state is only a seed and that
// offset, from which each call of a CPU kernel gets a generator of its own.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Device.h>

#include <cstdint>
#include <utility>

#include "backend/runtime/internal_api.h"

namespace pinion {

at::Generator make_generator(c10::Device device);

PINION_INTERNAL const at::Generator& default_generator(c10::Device device);

// The CPU generator from which one call of a kernel draws.
at::Generator cpu_generator_of(const at::Generator& generator);

// The seed, and the first of `count` positions in its sequence that no later call gets.
std::pair<uint64_t, uint64_t> take_positions(const at::Generator& generator, uint64_t count);

// A generator for one call of a CUDA kernel, seeded by a draw from a device generator.
at::Generator cuda_generator_from(const at::Generator& generator, c10::DeviceIndex index);

// Gives the default generators the CPU generator's seed, so that an earlier manual_seed() applies.
void install_default_generators();

}  // namespace pinion
