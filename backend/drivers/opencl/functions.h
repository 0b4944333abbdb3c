// The parts of the `opencl` driver that launch kernels.
#pragma once

#include <pinion/driver.h>
#include <pinion/embedding_extension.h>
#include <pinion/hash_extension.h>
#include <pinion/operator_extension.h>

#include <cstdint>

#include "memory.h"
#include "streams.h"

namespace pinion::drivers::opencl {

void add_move_functions(PinionDriver& driver);
void add_strided_copy(PinionDriver& driver);

const PinionHashExtension& hash_extension();
const PinionEmbeddingExtension& embedding_extension();
const PinionOperatorExtension& operator_extension();

void fill_with_zeros(const Queue& queue, Location to, uint64_t bytes);

}  // namespace pinion::drivers::opencl
