// Fills, and copies of rows that are chosen by index.
#include <algorithm>
#include <bit>

#include "functions.h"
#include "kernel.h"
#include "lanes.cl.h"
#include "lanes.h"
#include "moves.cl.h"

namespace pinion::drivers::opencl {
namespace {

Program& moves_program() {
  static auto& program = *new Program("moves", {embedded::lanes_cl, embedded::moves_cl});
  return program;
}

// clEnqueueFillBuffer() takes only whole, aligned patterns.
void launch_fill(const Queue& queue, Location to, uint64_t bytes, const uint8_t* pattern) {
  static Kernel& kernel = moves_program().kernel("fill");
  const auto head = static_cast<uint32_t>(std::min(bytes, -to.offset % 16));
  const auto tail = static_cast<uint32_t>((bytes - head) % 16);
  cl_uchar16 block{};
  std::rotate_copy(pattern, pattern + head, pattern + 16, block.s);
  const Lanes blocks = lanes_for(queue.device, (bytes - head) / 16);
  kernel.launch(queue, blocks.grid(1), to, head, blocks, tail, block);
}

PinionStatus fill(int32_t device, PinionStream* stream, void* to, size_t bytes,
                  const uint8_t* pattern) {
  return on_stream(device, stream, [&](const Queue& queue) {
    launch_fill(queue, locate(to, bytes), bytes, pattern);
  });
}

uint32_t unit_of(const PinionRows& rows) {
  return widest_unit(bits_of(rows.table) | bits_of(rows.packed) | rows.row_bytes | rows.row_stride);
}

PinionStatus gather_rows(int32_t device, PinionStream* stream, const PinionRows* rows) {
  return on_stream(device, stream, [&](const Queue& queue) {
    static Kernel& kernel = moves_program().kernel("gather_rows");
    const uint32_t unit = unit_of(*rows);
    const Lanes lanes = lanes_for(queue.device, rows->row_bytes / unit);
    kernel.launch(queue, lanes.grid(rows->count), rows->packed, for_reading(rows->table),
                  rows->row_stride, for_reading(rows->indices), rows->count, lanes, unit);
  });
}

PinionStatus scatter_rows(int32_t device, PinionStream* stream, const PinionRows* rows) {
  return on_stream(device, stream, [&](const Queue& queue) {
    static Kernel& kernel = moves_program().kernel("scatter_rows");
    const uint32_t unit = unit_of(*rows);
    const Lanes lanes = lanes_for(queue.device, rows->row_bytes / unit);
    // Batches keep the set of claimed rows small.
    const uint64_t batch = std::min(rows->count, uint64_t{1} << 18U);
    const auto claim_bits = static_cast<uint32_t>(std::bit_width((2 * batch) - 1));
    const uint64_t claim_bytes = sizeof(cl_uint) << claim_bits;
    const Owned<cl_mem> claims = make_buffer(queue.device, claim_bytes);
    for (uint64_t done = 0; done < rows->count; done += batch) {
      const uint64_t count = std::min(batch, rows->count - done);
      fill_with_zeros(queue, {claims.get()}, claim_bytes);
      kernel.launch(queue, lanes.grid(count),
                    for_reading(static_cast<const char*>(rows->packed) + (done * rows->row_bytes)),
                    rows->table, rows->row_stride, for_reading(rows->indices + done), count, lanes,
                    unit, Location{claims.get()}, claim_bits);
    }
  });
}

}  // namespace

void fill_with_zeros(const Queue& queue, Location to, uint64_t bytes) {
  constexpr uint8_t kZeros[16] = {};
  launch_fill(queue, to, bytes, kZeros);
}

void add_move_functions(PinionDriver& driver) {
  driver.fill = fill;
  driver.gather_rows = gather_rows;
  driver.scatter_rows = scatter_rows;
}

}  // namespace pinion::drivers::opencl
