// Runs a hash kernel where the table's memory is.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/hash_extension.h>

#include <cstdint>
#include <span>

#include "ops/hash/table.h"

namespace pinion::hash {

// Whether the device's kernels can read pinned host memory.
bool is_gpu(at::Device device);

// Where to run PyTorch's operators for this device: on it if CUDA kernels can, else on the CPU.
at::Device working_device(at::Device device);

// `words` and `rows` are contiguous, and are on the table's device or on the CPU.

// Fills the table's lines. Returns the position of the first duplicate word, or -1.
int64_t launch_build(const Table& table, const at::Tensor& words, uint64_t seed);

// Fills in the addresses of the table and of `values`, which may be undefined. The other addresses
// in `lookup` are on `device`, which is the table's device or a GPU that reads the table in place.
void launch_lookup(const Table& table, const at::Tensor& values, at::Device device,
                   PinionHashLookup lookup);

// Lookups that only find rows, each in its own table on `device`, by one launch if the driver can.
void launch_finds(std::span<const Table* const> tables, at::Device device,
                  std::span<PinionHashLookup> lookups);

// Adds the addresses of a table on the CPU, for a caller that runs the kernel itself.
PinionHashLookup with_table(const Table& table, PinionHashLookup lookup);

// Without `rows`, the words get the last rows before `row_end`.
void launch_append(const Table& table, const at::Tensor& words, const at::Tensor& rows,
                   int64_t row_end);

void launch_erase(const Table& table, const at::Tensor& words, const at::Tensor& rows);

void launch_rehash(const Table& table, const Table& from);

// Tells the race checker that the current stream uses the table. The launches do so themselves.
void report_access(const Table& table, bool writes);

}  // namespace pinion::hash
