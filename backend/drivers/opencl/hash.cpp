// The hash extension, with one work-item for each key.
#include <pinion/hash_layout.h>

#include <algorithm>

#include "functions.h"
#include "hash_changes.cl.h"
#include "hash_layout.h.h"
#include "hash_lookup.cl.h"
#include "kernel.h"
#include "lanes.cl.h"
#include "lanes.h"

namespace pinion::drivers::opencl {
namespace {

Program& lookup_program() {
  static auto& program = *new Program(
      "hash_lookup", {embedded::lanes_cl, embedded::hash_layout_h, embedded::hash_lookup_cl});
  return program;
}

Program& changes_program() {
  static auto& program =
      *new Program("hash_changes", {embedded::hash_layout_h, embedded::hash_changes_cl});
  return program;
}

void clear_table(const Queue& queue, void* table, uint64_t bucket_count) {
  const uint64_t bytes = (1 + bucket_count) * PINION_HASH_LINE_BYTES;
  fill_with_zeros(queue, locate(table, bytes), bytes);
}

PinionStatus build_table(int32_t device, PinionStream* stream, const PinionHashBuild* build,
                         int64_t* duplicate) {
  return on_stream(device, stream, [&](const Queue& queue) {
    static Kernel& claim = changes_program().kernel("claim_slots");
    static Kernel& finish = changes_program().kernel("finish_build");
    cl_uint first = PINION_HASH_MAX_KEYS;  // never a valid position
    const Owned<cl_mem> reply = make_buffer(queue.device, sizeof(first), &first);
    const Location keys = for_reading(unless_empty(build->keys, build->count));
    clear_table(queue, build->table, build->bucket_count);
    claim.launch(queue, items(build->count), build->table, build->bucket_count, build->seed, keys,
                 build->count, Location{reply.get()});
    finish.launch(queue, items(build->bucket_count), build->table, build->bucket_count, build->seed,
                  keys, build->count);
    check(clEnqueueReadBuffer(queue.handle, reply.get(), CL_TRUE, 0, sizeof(first), &first, 0,
                              nullptr, nullptr),
          "clEnqueueReadBuffer");
    *duplicate = first == PINION_HASH_MAX_KEYS ? -1 : int64_t{first};
  });
}

void launch_lookup(const Queue& queue, const PinionHashLookup& lookup) {
  static Kernel& find_numbers = lookup_program().kernel("find_numbers");
  static Kernel& find_and_gather = lookup_program().kernel("find_and_gather");
  const uint64_t row_bytes = lookup.out != nullptr ? lookup.row_bytes : 0;
  const PinionHashText& keys = lookup.key_text;
  const PinionHashText& queries = keys.ends != nullptr ? lookup.query_text : keys;
  if (row_bytes == 0 && keys.ends == nullptr) {
    find_numbers.launch(queue, items(lookup.rows != nullptr ? lookup.count : 0),
                        for_reading(lookup.table), lookup.bucket_count, lookup.row_count,
                        for_reading(lookup.queries), for_reading(lookup.valid), lookup.count,
                        lookup.rows);
    return;
  }
  const uint32_t unit =
      widest_unit(bits_of(lookup.out) | bits_of(lookup.values) | row_bytes | lookup.row_stride);
  const Lanes lanes = lanes_for(queue.device, row_bytes / unit);
  cl_uchar16 fill{};
  std::ranges::copy(lookup.fill, fill.s);
  find_and_gather.launch(
      queue, lanes.grid(lookup.count), for_reading(lookup.table), lookup.bucket_count,
      lookup.row_count, for_reading(lookup.queries), for_reading(lookup.valid), lookup.count,
      lookup.rows, for_reading(unless_empty(keys.ends, lookup.row_count)),
      for_reading(unless_empty(keys.bytes, keys.byte_count)), keys.byte_count,
      for_reading(queries.ends), for_reading(unless_empty(queries.bytes, queries.byte_count)),
      queries.byte_count, unless_empty(lookup.out, row_bytes),
      for_reading(unless_empty(lookup.values, std::min(row_bytes, lookup.row_count))),
      lookup.row_stride, lanes, unit, fill);
}

PinionStatus look_up(int32_t device, PinionStream* stream, const PinionHashLookup* lookup) {
  return on_stream(device, stream, [&](const Queue& queue) {
    if (lookup->count > 0) {
      launch_lookup(queue, *lookup);
    }
  });
}

PinionStatus append_keys(int32_t device, PinionStream* stream, const PinionHashUpdate* update) {
  return on_stream(device, stream, [&](const Queue& queue) {
    static Kernel& kernel = changes_program().kernel("append");
    kernel.launch(queue, items(update->count), update->table, update->bucket_count,
                  for_reading(update->keys), for_reading(update->rows), update->count,
                  update->row_end);
  });
}

PinionStatus erase_keys(int32_t device, PinionStream* stream, const PinionHashUpdate* update) {
  return on_stream(device, stream, [&](const Queue& queue) {
    static Kernel& kernel = changes_program().kernel("erase");
    kernel.launch(queue, items(update->count), update->table, update->bucket_count,
                  for_reading(update->keys), for_reading(update->rows), update->count);
  });
}

PinionStatus rehash_table(int32_t device, PinionStream* stream, const PinionHashRehash* rehash) {
  return on_stream(device, stream, [&](const Queue& queue) {
    static Kernel& kernel = changes_program().kernel("rehash");
    clear_table(queue, rehash->table, rehash->bucket_count);
    kernel.launch(queue, items(rehash->from_bucket_count), rehash->table, rehash->bucket_count,
                  for_reading(rehash->from), rehash->from_bucket_count);
  });
}

}  // namespace

const PinionHashExtension& hash_extension() {
  static constexpr PinionHashExtension kExtension{.struct_size = sizeof(PinionHashExtension),
                                                  .layout_version = PINION_HASH_LAYOUT_VERSION,
                                                  .build = build_table,
                                                  .lookup = look_up,
                                                  .append = append_keys,
                                                  .erase = erase_keys,
                                                  .rehash = rehash_table};
  return kExtension;
}

}  // namespace pinion::drivers::opencl
